-- The state as version 1 wrote it. Never change this file.
PRAGMA user_version = 1;
CREATE TABLE owner (tenant TEXT NOT NULL);
CREATE TABLE tokens (
    id TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, account TEXT NOT NULL,
    created REAL NOT NULL, expires REAL, revoked REAL);
CREATE TABLE logins (
    hash TEXT PRIMARY KEY, csrf TEXT NOT NULL, token TEXT,
    account TEXT NOT NULL, channel TEXT NOT NULL, sender TEXT NOT NULL, expires REAL NOT NULL);
CREATE TABLE sessions (
    id TEXT PRIMARY KEY, agent TEXT NOT NULL, account TEXT NOT NULL, channel TEXT NOT NULL,
    conversation TEXT NOT NULL, owner TEXT NOT NULL, opener TEXT NOT NULL,
    created REAL NOT NULL, active REAL NOT NULL, state TEXT NOT NULL);
CREATE UNIQUE INDEX open_sessions ON sessions (account, channel, owner, agent, conversation)
    WHERE state = 'open';
CREATE INDEX sessions_by_state ON sessions (state, active);
CREATE TABLE participants (
    session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE, sender TEXT NOT NULL,
    joined REAL NOT NULL, PRIMARY KEY (session, sender));
CREATE TABLE events (
    channel TEXT NOT NULL, id TEXT NOT NULL, time REAL NOT NULL, PRIMARY KEY (channel, id));
CREATE TABLE turns (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE, key TEXT,
    sender TEXT NOT NULL, text TEXT NOT NULL, resources TEXT NOT NULL, address TEXT NOT NULL,
    approval TEXT, steps TEXT NOT NULL, state TEXT NOT NULL, reply TEXT, refusal TEXT,
    received REAL NOT NULL, answered REAL, UNIQUE (session, key));
CREATE INDEX turns_by_state ON turns (state, session);
CREATE TABLE writes (
    session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE, key TEXT NOT NULL,
    turn INTEGER, digest TEXT NOT NULL, state TEXT NOT NULL, result TEXT,
    PRIMARY KEY (session, key));
CREATE TABLE approvals (
    id TEXT PRIMARY KEY, session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    turn INTEGER, agent TEXT NOT NULL, tool TEXT NOT NULL, arguments TEXT NOT NULL,
    account TEXT NOT NULL, channel TEXT NOT NULL, sender TEXT NOT NULL, state TEXT NOT NULL,
    created REAL NOT NULL, expires REAL NOT NULL, approver TEXT, decided REAL);
CREATE INDEX approvals_by_session ON approvals (session, state);
CREATE TABLE memory (
    agent TEXT NOT NULL, owner TEXT NOT NULL, key TEXT NOT NULL, text TEXT NOT NULL,
    PRIMARY KEY (agent, owner, key));
CREATE TABLE audit (
    id INTEGER PRIMARY KEY, time REAL NOT NULL, action TEXT NOT NULL, target TEXT NOT NULL,
    account TEXT NOT NULL, channel TEXT NOT NULL, sender TEXT NOT NULL, agent TEXT NOT NULL,
    session TEXT NOT NULL, arguments TEXT NOT NULL, passed TEXT NOT NULL,
    outcome TEXT NOT NULL, layer TEXT, code TEXT, reason TEXT);
CREATE INDEX audit_by_session ON audit (session);
CREATE INDEX audit_of_strangers ON audit (id) WHERE account = '';

INSERT INTO owner VALUES ('acme');
INSERT INTO tokens VALUES ('t1',
    '67b8615ef08199a28969b14cca60ac9ecc46130e09b99121fbee74026f82887e', 'billing-user', 1, NULL, NULL);
INSERT INTO sessions VALUES (
    's1', 'billing', 'billing-user', 'api', 'c', 'billing-user', 'billing-user', 1, 9e9, 'open');
INSERT INTO participants VALUES ('s1', 'billing-user', 1);
INSERT INTO turns VALUES
    (1, 's1', NULL, 'billing-user', 'hello', '[]', '{}', NULL, '[]', 'done', 'hi', NULL, 1, 2),
    (2, 's1', NULL, 'billing-user', 'queued', '[]', '{}', NULL, '[]', 'queued', NULL, NULL, 3, NULL);
INSERT INTO writes VALUES ('s1', 'caller k', NULL,
    '8e0b4e3c9f77de657d01cc87dbded6599b97a422cdaae3ad449019488672a027', 'running', NULL);
INSERT INTO approvals VALUES ('a1', 's1', NULL, 'billing', 'refund', '{"amount":99,"order":"1"}',
    'billing-user', 'api', 'billing-user', 'approved', 1, 9e9, 'approver', 2);
INSERT INTO memory VALUES ('billing', '["billing-user","api","billing-user"]', 'k', 'v');
INSERT INTO audit VALUES (1, 9e9, 'call', 'run', 'billing-user', 'api', 'billing-user', 'billing',
    's1', '{"argv":["true"]}', 'tenant route session workspace execution tool', 'started',
    NULL, NULL, NULL);
