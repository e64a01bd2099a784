#include "simulation.h"

#include "broker_model.h"
#include "cleanup_model.h"
#include "event_loop.h"
#include "postgres_model.h"
#include "relay_model.h"
#include "support.h"

/* From the start of the last fault, within which everything must be delivered and confirmed. */
static constexpr int64_t PROGRESS_TIMEOUT_US = 300 * SECONDS;
static constexpr size_t MAX_TIMER_COUNT = 1'000'000; /* for a loop in which no time passes */

enum fault {
    FAULT_KILL,
    FAULT_TERMINATE,
    FAULT_SUSPEND,
    FAULT_NETWORK_PARTITION,
    FAULT_STREAM_LOSS,
    FAULT_POSTGRES_CRASH,
    FAULT_CLEANUP_LOCK,
    FAULT_BROKER_OUTAGE,
    FAULT_PARTITION_OUTAGE,
    FAULT_THROTTLING,
    FAULT_FENCING,
    FAULT_OFFSET_RESET,
    FAULT_TOPIC_DELETION,
    FAULT_COUNT,
};

/* Keeps one relay process running. */
struct supervisor {
    struct relay_model *relay; /* nullptr between an exit and the restart */
    struct timer restart_timer;
};

static struct simulation {
    struct supervisor supervisors[2];
    bool has_dead_letter_topic;
    unsigned startup_fault_percent;
    size_t timer_count;
    bool is_delivery_complete;
    bool has_exited; /* the relay of run_single_relay() */
    enum error_kind exit_code;
} simulation;

static void schedule_restart(struct supervisor *supervisor)
{
    supervisor->relay = nullptr;
    event_loop_start_timer(&supervisor->restart_timer, draw_log_uniform(MS, SECONDS));
}

static void on_supervised_exit(void *context, enum error_kind exit_code)
{
    REQUIRE(exit_code != ERROR_GAP, "progress", "false alarm: the relay reported a gap");
    if (exit_code == ERROR_BAD_EVENT) {
        checker_handle_bad_event_exit();
        /* Until an operator follows the error's hint, relays restart with the same flags. */
        if (draw_chance(40))
            simulation.has_dead_letter_topic = true;
        else if (draw_chance(80))
            postgres_crash();
    }
    schedule_restart(context);
}

static void end_active_stream(void *)
{
    if (simulation.is_delivery_complete)
        return;
    TRACE("fault: stream loss");
    postgres_end_stream(postgres_get_active_stream());
}

static void inject_process_fault(struct supervisor *supervisor, enum fault fault,
                                 int64_t duration_us)
{
    if (!supervisor->relay)
        return;
    if (fault == FAULT_KILL) {
        relay_model_kill(supervisor->relay);
        schedule_restart(supervisor);
    } else if (fault == FAULT_TERMINATE) {
        relay_model_terminate(supervisor->relay);
    } else if (fault == FAULT_SUSPEND) {
        relay_model_suspend(supervisor->relay, duration_us);
    } else {
        relay_model_partition_network(supervisor->relay, duration_us);
        /* The relay may then get the slot back directly from the one that took over. */
        if (draw_chance(50))
            event_loop_call_later(duration_us, end_active_stream, nullptr);
    }
}

/* A process fault applies to the relay of the supervisor in `context`. */
static void inject_fault(void *context)
{
    static const char *const names[FAULT_COUNT] = {
        [FAULT_KILL] = "kill",
        [FAULT_TERMINATE] = "terminate",
        [FAULT_SUSPEND] = "suspend",
        [FAULT_NETWORK_PARTITION] = "network partition",
        [FAULT_STREAM_LOSS] = "stream loss",
        [FAULT_POSTGRES_CRASH] = "Postgres crash",
        [FAULT_CLEANUP_LOCK] = "cleanup lock",
        [FAULT_BROKER_OUTAGE] = "broker outage",
        [FAULT_PARTITION_OUTAGE] = "partition outage",
        [FAULT_THROTTLING] = "throttling",
        [FAULT_FENCING] = "fencing",
        [FAULT_OFFSET_RESET] = "offset reset",
        [FAULT_TOPIC_DELETION] = "topic deletion",
    };
    if (get_time_us() >= scenario->faults_end_us)
        return;
    enum fault fault = (enum fault)draw_index(FAULT_COUNT);
    int64_t duration_us = draw_log_uniform(100 * MS, 12 * SECONDS);
    size_t topic_index = draw_index(TOPIC_COUNT);
    TRACE("fault: %s (%" PRId64 " ms)", names[fault], duration_us / MS);
    switch (fault) {
    case FAULT_STREAM_LOSS:
        postgres_end_stream(postgres_get_active_stream());
        break;
    case FAULT_POSTGRES_CRASH:
        postgres_crash();
        break;
    case FAULT_CLEANUP_LOCK:
        cleanup_model_block(duration_us);
        break;
    case FAULT_BROKER_OUTAGE:
        broker_start_outage(duration_us);
        break;
    case FAULT_PARTITION_OUTAGE:
        broker_start_partition_outage(topic_index, (int32_t)draw_index(2), duration_us);
        break;
    case FAULT_THROTTLING:
        broker_start_throttling(duration_us, draw_log_uniform(10 * MS, 3 * SECONDS));
        break;
    case FAULT_FENCING:
        broker_expire_transactions();
        break;
    case FAULT_TOPIC_DELETION:
        broker_delete_topic(topic_index, duration_us);
        break;
    case FAULT_OFFSET_RESET:
        broker_reset_offsets(topic_index);
        break;
    default:
        inject_process_fault(context, fault, duration_us);
    }
}

/* Fencing and the verification of the checkpoint are brief, so faults are aimed at them. */
static void on_stream_start(void *context)
{
    if (draw_chance(simulation.startup_fault_percent))
        event_loop_call_later(draw_log_uniform(50, 100 * MS), inject_fault, context);
}

static void start_relay(void *context)
{
    struct supervisor *supervisor = context;
    supervisor->relay = relay_model_start(
        &(struct relay_options){.has_dead_letter_topic = simulation.has_dead_letter_topic,
                                .on_exit = on_supervised_exit,
                                .on_stream_start = on_stream_start,
                                .context = supervisor});
}

static void expire_producer_state(void *)
{
    TRACE("fault: idle producer state expires");
    broker_expire_idle_producers(100 * SECONDS);
}

/* Each fault shortly follows a commit, when records are in flight. */
static void schedule_faults(void)
{
    for (size_t count = draw_chance(15) ? 0 : 1 + draw_index(8); count > 0; count--) {
        int64_t time_us = scenario->transactions[draw_index(scenario->transaction_count)].commit_us;
        time_us += draw_log_uniform(100, 2 * SECONDS);
        event_loop_call_later(time_us - get_time_us(), inject_fault,
                              &simulation.supervisors[draw_index(scenario->relay_count)]);
    }
    if (scenario->idle_end_us != NEVER_US)
        event_loop_call_later(scenario->idle_end_us - MS - get_time_us(), expire_producer_state,
                              nullptr);
}

/* `get_pending_reason` returns nullptr when the wait is over. */
static void run_until(const char *(*get_pending_reason)(void), int64_t deadline_us)
{
    for (const char *reason; (reason = get_pending_reason());) {
        REQUIRE(get_time_us() < deadline_us && simulation.timer_count++ < MAX_TIMER_COUNT,
                "progress", "timeout after %zu timers: %s", simulation.timer_count, reason);
        event_loop_run_next_timer();
    }
}

static const char *get_delivery_pending_reason(void)
{
    const struct transaction_spec *last = &scenario->transactions[scenario->transaction_count - 1];
    if (get_time_us() < scenario->faults_end_us)
        return "faults are still being injected";
    if (postgres_get_confirmed_lsn() < last->end_lsn)
        return "the slot has not passed the last transaction";
    for (size_t i = 0; i < scenario->relay_count; i++) {
        const struct relay_model *relay = simulation.supervisors[i].relay;
        if (relay && relay_model_is_streaming(relay))
            return relay_model_get_not_ready_reason(relay);
    }
    return "no relay is streaming";
}

static void stop_supervised_relays(void)
{
    for (size_t i = 0; i < scenario->relay_count; i++) {
        if (simulation.supervisors[i].relay)
            relay_model_kill(simulation.supervisors[i].relay);
        event_loop_stop_timer(&simulation.supervisors[i].restart_timer);
    }
}

static void on_single_relay_exit(void *, enum error_kind exit_code)
{
    simulation.has_exited = true;
    simulation.exit_code = exit_code;
}

static const char *get_exit_pending_reason(void)
{
    return simulation.has_exited ? nullptr : "the relay has not exited";
}

static void run_single_relay(bool retires_checkpoint, enum error_kind expected_exit_code)
{
    simulation.has_exited = false;
    relay_model_start(&(struct relay_options){.has_dead_letter_topic = true,
                                              .retires_checkpoint = retires_checkpoint,
                                              .on_exit = on_single_relay_exit});
    run_until(get_exit_pending_reason, get_time_us() + PROGRESS_TIMEOUT_US);
    REQUIRE(simulation.exit_code == expected_exit_code, "gap", "the exit code is %d, not %d",
            simulation.exit_code, expected_exit_code);
}

/* A slot that does not match the checkpoint must stop the relay, until that is retired. */
static void simulate_checkpoint_retirement(void)
{
    lsn_t checkpoint_lsn = broker_get_checkpoint().position.lsn;
    if (draw_chance(70)) {
        if (draw_chance(75))
            postgres_restore_snapshot(checkpoint_lsn);
        else
            postgres_advance_slot(checkpoint_lsn + 1);
        lsn_t confirmed_lsn = postgres_get_confirmed_lsn();
        run_single_relay(false, ERROR_GAP);
        /* Cleanup entries that fill the buffer release the slot. */
        REQUIRE(postgres_get_confirmed_lsn() == confirmed_lsn || scenario->has_cleanup, "gap",
                "the slot moved while the checkpoint was being verified");
    }
    run_single_relay(true, ERROR_NONE);
    REQUIRE(broker_get_checkpoint().system_id == 0, "gap", "the checkpoint was not deleted");
}

uint64_t simulation_run_seed(uint64_t seed, bool is_tracing)
{
    support_start_run(seed, is_tracing);
    scenario_generate();
    checker_reset();
    broker_reset();
    postgres_reset();
    relay_model_reset();
    cleanup_model_block(0);
    simulation = (struct simulation){.has_dead_letter_topic = scenario->has_dead_letter_topic,
                                     .startup_fault_percent = draw_chance(30) ? 60 : 0};
    for (size_t i = 0; i < scenario->relay_count; i++) {
        struct supervisor *supervisor = &simulation.supervisors[i];
        event_loop_init_timer(&supervisor->restart_timer, nullptr, start_relay, supervisor);
        start_relay(supervisor);
    }
    schedule_faults();

    /* Each confirmation is checked, so a slot that passes every transaction means no loss. */
    run_until(get_delivery_pending_reason, scenario->faults_end_us + PROGRESS_TIMEOUT_US);
    simulation.is_delivery_complete = true;
    stop_supervised_relays();
    if (scenario->is_exactly_once && draw_chance(20))
        simulate_checkpoint_retirement();
    event_loop_reset();
    return support_finish_run();
}
