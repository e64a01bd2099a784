-- Returns a row if a session waits for an exclusive lock on a table that the given process has
-- locked. A process that is only queued ahead of the waiter holds nothing that it could release.
WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE locktype = 'relation')
SELECT FROM locks waiter JOIN locks holder USING (database, relation)
WHERE NOT waiter.granted AND waiter.mode = 'AccessExclusiveLock'
    AND holder.granted AND holder.pid = ${pid}
LIMIT 1
