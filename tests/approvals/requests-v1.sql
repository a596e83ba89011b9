PRAGMA user_version = 1;
CREATE TABLE requests (
    id TEXT PRIMARY KEY, operation TEXT NOT NULL, target BLOB NOT NULL, why TEXT NOT NULL,
    asked_as BLOB NOT NULL, warnings TEXT NOT NULL, workspace BLOB NOT NULL, run TEXT NOT NULL,
    agent BLOB NOT NULL, policy TEXT NOT NULL, policy_file BLOB, keeps_running INTEGER NOT NULL,
    created REAL NOT NULL, expires REAL NOT NULL, times INTEGER NOT NULL, status TEXT NOT NULL,
    scope TEXT, decided_by TEXT, note BLOB NOT NULL, effect TEXT
);
INSERT INTO requests VALUES (
    '0123abcd', 'write', CAST('/srv/data' AS BLOB), 'to build', CAST('/srv/link' AS BLOB),
    '["a warning"]', CAST('/srv/project' AS BLOB), 'run', CAST('builder' AS BLOB), 'digest', NULL,
    1, 1700000000.0, 9000000000.0, 2, 'pending', NULL, NULL, X'', NULL
);
