-- An expression for the baseline that `init` stores. The members of `kept` override those of the
-- catalog's current state, so a table that is already recorded keeps its entry.
(SELECT baseline
    || jsonb_build_object(
        'recorded_at', floor(extract(epoch FROM now())),
        'confirmed_flush_lsn',
        (SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = ${slot}))
    || (kept - 'unsent')
    || ${added}
    || ${generation}
    || jsonb_build_object('tables', (baseline->'tables') || coalesce(kept->'tables', '{}'))
FROM (SELECT coalesce(${kept}::jsonb, '{}') AS kept) previous_state, (
${baseline_query}) current_state)
