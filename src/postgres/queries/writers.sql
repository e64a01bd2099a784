-- This database's transactions that got their ID before the given one. A transaction that is being
-- prepared or finished moves between the two views, and holds the lock on its ID throughout.
SELECT coalesce('open transaction of process ' || l.pid, 'prepared transaction ' || transactionid)
FROM pg_locks l
WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock'
    AND age(transactionid) > age('${xid}'::xid)
    AND NOT EXISTS (
        SELECT FROM pg_stat_activity a WHERE a.pid = l.pid AND datname <> current_database()
        UNION ALL
        SELECT FROM pg_prepared_xacts
        WHERE transaction = transactionid AND database <> current_database())
LIMIT 1
