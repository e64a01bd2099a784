#include "walpost/system/secret.h"

#include "walpost/system/deadline.h"
#include "walpost/system/file.h"
#include "walpost/util/buffer.h"
#include "walpost/util/string.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

void secret_free(char *secret)
{
    if (secret)
        explicit_bzero(secret, strlen(secret));
    free(secret);
}

/* Other whitespace is kept, since a password may begin or end with it. */
static char *copy_without_newlines(const char *text)
{
    text += strspn(text, "\r\n");
    size_t size = strlen(text);
    while (size > 0 && strchr("\r\n", text[size - 1]))
        size--;
    return size > 0 ? string_format("%.*s", (int)size, text) : nullptr;
}

char *secret_read_file(const char *path, const char *flag, struct error *err)
{
    AUTO(secret) char *text = file_read_text(path, flag, ERROR_SETUP, err);
    char *secret = text ? copy_without_newlines(text) : nullptr;
    if (text && !secret)
        error_write(err, ERROR_SETUP, "%s \"%s\" is empty", flag, path);
    return secret;
}

/* Returns an errno value. Standard error is discarded, since it may contain the secret. */
static int spawn_shell(const char *command, int output_fd, pid_t *pid)
{
    posix_spawn_file_actions_t file_actions;
    posix_spawn_file_actions_init(&file_actions);
    posix_spawn_file_actions_adddup2(&file_actions, output_fd, STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&file_actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&file_actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);

    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK |
                                              POSIX_SPAWN_SETSIGDEF);

    /* Through the environment, so that a secret in the command does not show in the shell's ps. */
    char shell[] = "/bin/sh", option[] = "-c", script[] = "eval \"$SECRET_COMMAND\"";
    char *arguments[] = {shell, option, script, nullptr};
    size_t count = 0;
    while (environ[count])
        count++;
    char **environment = memory_new(count + 2, sizeof(char *));
    memcpy(environment, environ, count * sizeof(char *));
    AUTO(secret) char *variable = string_format("SECRET_COMMAND=%s", command);
    environment[count] = variable;

    int spawn_errno = posix_spawn(pid, shell, &file_actions, &attributes, arguments, environment);
    free(environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&file_actions);
    return spawn_errno;
}

/* Reads until the shell exits, which need not close the pipe if it left a daemon behind. */
static const char *read_command_output(pid_t pid, int input_fd, int timeout_ms, struct buffer *out,
                                       int *status)
{
    static constexpr int CHUNK_BYTES = 4096;
    static constexpr int POLL_INTERVAL_MS = 5;
    int64_t deadline_ms = deadline_from_timeout(timeout_ms);
    for (bool exited = false; out->size <= FILE_MAX_BYTES;) {
        ssize_t size = read(input_fd, buffer_reserve(out, CHUNK_BYTES), CHUNK_BYTES);
        if (size > 0) {
            out->size += (size_t)size;
            continue;
        }
        if (exited)
            return nullptr;
        int64_t poll_deadline_ms = deadline_from_timeout(POLL_INTERVAL_MS);
        if (poll_deadline_ms > deadline_ms)
            break;
        deadline_poll_fd(poll_deadline_ms, size == 0 ? -1 : input_fd, POLLIN);
        exited = waitpid(pid, status, WNOHANG) != 0;
    }
    kill(-pid, SIGKILL);
    waitpid(pid, nullptr, 0);
    return out->size > FILE_MAX_BYTES ? "printed more than 1 MB" : "did not finish in time";
}

static bool run_command(const char *command, const char *flag, int timeout_ms, struct buffer *out,
                        struct error *err)
{
    int pipe_fds[2];
    if (pipe2(pipe_fds, O_CLOEXEC) != 0)
        return error_set(err, ERROR_UNAVAILABLE, "could not start %s: %s", flag, strerror(errno));
    fcntl(pipe_fds[0], F_SETFL, O_NONBLOCK);
    pid_t pid;
    int status = 0, spawn_errno = spawn_shell(command, pipe_fds[1], &pid);
    close(pipe_fds[1]);
    const char *failure_reason =
        spawn_errno ? nullptr : read_command_output(pid, pipe_fds[0], timeout_ms, out, &status);
    close(pipe_fds[0]);

    if (spawn_errno)
        return error_set(err, ERROR_UNAVAILABLE, "could not start %s: %s", flag,
                         strerror(spawn_errno));
    if (failure_reason)
        return error_set(err, ERROR_UNAVAILABLE, "%s %s", flag, failure_reason);
    if (WIFSIGNALED(status))
        return error_set(err, ERROR_UNAVAILABLE, "%s ended by signal %d", flag, WTERMSIG(status));
    int exit_code = WEXITSTATUS(status);
    if (exit_code == 126 || exit_code == 127)
        return error_set(err, ERROR_SETUP, "%s is not found or not executable", flag);
    if (exit_code != 0)
        return error_set(err, ERROR_UNAVAILABLE, "%s exited with status %d", flag, exit_code);
    return true;
}

char *secret_run_command(const char *command, const char *flag, int timeout_ms, struct error *err)
{
    struct buffer out = {};
    bool succeeded = run_command(command, flag, timeout_ms, &out, err);
    AUTO(secret) char *text = buffer_take_string(&out);
    char *secret = succeeded ? copy_without_newlines(text) : nullptr;
    if (succeeded && !secret)
        error_write(err, ERROR_UNAVAILABLE, "%s printed nothing", flag);
    if (!secret)
        error_write_hint(err,
                         "Run the command manually to see the cause: its output is never logged.");
    return secret;
}
