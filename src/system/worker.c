#include "walpost/system/worker.h"

#include "walpost/util/memory.h"

#include <assert.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <utlist.h>

struct task {
    void (*run)(void *job);
    void (*on_done)(void *job);
    void *job;
    struct task *prev, *next;
};

struct worker {
    pthread_t thread;
    int wakeup_fd;
    struct event *wakeup_event;
    size_t pending_count;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t condition;
    struct task *queued_tasks;
    struct task *finished_tasks;
    bool is_stopping;
};

static void *run_worker_thread(void *argument)
{
    struct worker *worker = argument;
    pthread_mutex_lock(&worker->lock);
    while (!worker->is_stopping) {
        struct task *task = worker->queued_tasks;
        if (!task) {
            pthread_cond_wait(&worker->condition, &worker->lock);
            continue;
        }
        DL_DELETE(worker->queued_tasks, task);
        pthread_mutex_unlock(&worker->lock);
        task->run(task->job);
        pthread_mutex_lock(&worker->lock);
        DL_APPEND(worker->finished_tasks, task);
        pthread_mutex_unlock(&worker->lock);
        eventfd_write(worker->wakeup_fd, 1);
        pthread_mutex_lock(&worker->lock);
    }
    pthread_mutex_unlock(&worker->lock);
    return nullptr;
}

static void on_wakeup(evutil_socket_t, short, void *argument)
{
    struct worker *worker = argument;
    pthread_mutex_lock(&worker->lock);
    struct task *task = worker->finished_tasks;
    worker->finished_tasks = nullptr;
    pthread_mutex_unlock(&worker->lock);
    for (struct task *next; task; task = next) {
        next = task->next;
        worker->pending_count--;
        if (task->on_done)
            task->on_done(task->job);
        free(task);
    }
}

struct worker *worker_new(struct event_base *base)
{
    struct worker *worker = memory_new(1, sizeof(*worker));
    pthread_mutex_init(&worker->lock, nullptr);
    pthread_cond_init(&worker->condition, nullptr);
    worker->wakeup_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    worker->wakeup_event =
        event_new(base, worker->wakeup_fd, EV_READ | EV_PERSIST | EV_ET, on_wakeup, worker);
    if (worker->wakeup_fd < 0 || event_add(worker->wakeup_event, nullptr) != 0 ||
        pthread_create(&worker->thread, nullptr, run_worker_thread, worker) != 0)
        abort();
    return worker;
}

void worker_submit(struct worker *worker, void (*run)(void *job), void (*on_done)(void *job),
                   void *job)
{
    struct task *task = memory_new(1, sizeof(*task));
    *task = (struct task){.run = run, .on_done = on_done, .job = job};
    worker->pending_count++;
    pthread_mutex_lock(&worker->lock);
    DL_APPEND(worker->queued_tasks, task);
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_signal(&worker->condition);
}

bool worker_is_busy(const struct worker *worker)
{
    return worker->pending_count > 0;
}

void worker_free(struct worker *worker)
{
    if (!worker)
        return;
    assert(!worker_is_busy(worker));
    pthread_mutex_lock(&worker->lock);
    worker->is_stopping = true;
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_signal(&worker->condition);
    pthread_join(worker->thread, nullptr);
    event_free(worker->wakeup_event);
    close(worker->wakeup_fd);
    free(worker);
}
