#include "walpost/observability/log_writer.h"

#include "walpost/system/clock.h"
#include "walpost/util/memory.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <time.h>
#include <unistd.h>
#include <utlist.h>

static constexpr size_t MAX_QUEUED_BYTES = 1 << 20;
/* The wait keeps the log in order with standard output, and complete after a crash. */
static constexpr int64_t WRITE_TIMEOUT_US = 20 * MILLISECOND_US;
static constexpr int64_t FLUSH_TIMEOUT_US = SECOND_US;

struct queued_text {
    struct queued_text *prev, *next;
    size_t size;
    char data[];
};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t text_queued;
    pthread_cond_t text_written;
    struct queued_text *queue; /* its head stays in it until it is written */
    size_t queued_bytes;
} writer = {.lock = PTHREAD_MUTEX_INITIALIZER,
            .text_queued = PTHREAD_COND_INITIALIZER,
            .text_written = PTHREAD_COND_INITIALIZER};

/* Discards the text if standard error is closed. Another process may have made it non-blocking. */
static void write_text(const struct queued_text *text)
{
    for (size_t offset = 0; offset < text->size;) {
        ssize_t size = write(STDERR_FILENO, text->data + offset, text->size - offset);
        if (size >= 0)
            offset += (size_t)size;
        else if (errno == EAGAIN)
            poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, -1);
        else if (errno != EINTR)
            return;
    }
}

static void *run_writer_thread(void *)
{
    pthread_mutex_lock(&writer.lock);
    for (;;) {
        while (!writer.queue)
            pthread_cond_wait(&writer.text_queued, &writer.lock);
        struct queued_text *text = writer.queue;
        pthread_mutex_unlock(&writer.lock);
        write_text(text);
        pthread_mutex_lock(&writer.lock);
        DL_DELETE(writer.queue, text);
        writer.queued_bytes -= text->size;
        free(text);
        pthread_cond_broadcast(&writer.text_written);
    }
    return nullptr;
}

static void start_writer_thread(void)
{
    pthread_t thread;
    if (pthread_create(&thread, nullptr, run_writer_thread, nullptr) != 0)
        abort();
    pthread_detach(thread);
}

/* The caller holds the lock. Returns false after `timeout_us` with no completed write. */
static bool wait_for_write(int64_t timeout_us)
{
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    int64_t nanoseconds = deadline.tv_nsec + timeout_us * 1000;
    deadline.tv_sec += nanoseconds / 1'000'000'000;
    deadline.tv_nsec = nanoseconds % 1'000'000'000;
    return pthread_cond_clockwait(&writer.text_written, &writer.lock, CLOCK_MONOTONIC, &deadline) ==
           0;
}

bool log_writer_write(struct bytes text)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_writer_thread);
    pthread_mutex_lock(&writer.lock);
    bool is_blocked = writer.queue != nullptr;
    bool fits = writer.queued_bytes + text.size <= MAX_QUEUED_BYTES;
    if (fits) {
        struct queued_text *copy = memory_new(1, sizeof(*copy) + text.size);
        copy->size = text.size;
        memcpy(copy->data, text.data, text.size);
        DL_APPEND(writer.queue, copy);
        writer.queued_bytes += text.size;
        pthread_cond_signal(&writer.text_queued);
        if (!is_blocked)
            wait_for_write(WRITE_TIMEOUT_US);
    }
    pthread_mutex_unlock(&writer.lock);
    return fits;
}

void log_writer_flush(void)
{
    pthread_mutex_lock(&writer.lock);
    while (writer.queue && wait_for_write(FLUSH_TIMEOUT_US))
        continue;
    pthread_mutex_unlock(&writer.lock);
}
