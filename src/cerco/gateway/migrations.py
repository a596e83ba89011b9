"""The tables of the gateway's database, as the steps that make them."""

# The file's `user_version` is how many of these have run. Never edit one; append another.
MIGRATIONS = (
    """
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
    """,
    "ALTER TABLE writes ADD COLUMN doubted REAL",
    """
    ALTER TABLE owner ADD COLUMN probed REAL;
    ALTER TABLE owner ADD COLUMN amnesia_until REAL NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD COLUMN is_group INTEGER NOT NULL DEFAULT 0;
    UPDATE sessions SET is_group = 1
        WHERE owner = '' AND (conversation GLOB '[CG]*/*' OR conversation GLOB '-*');
    CREATE INDEX sessions_by_conversation ON sessions (channel, conversation);
    CREATE TABLE summaries (
        session TEXT PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
        through INTEGER NOT NULL, text TEXT NOT NULL);
    CREATE TABLE thread_lines (
        channel TEXT NOT NULL, id TEXT NOT NULL, conversation TEXT NOT NULL,
        session TEXT NOT NULL, sender TEXT NOT NULL, speaker TEXT NOT NULL, text TEXT NOT NULL,
        time REAL NOT NULL, PRIMARY KEY (channel, id));
    CREATE INDEX lines_by_thread ON thread_lines (channel, conversation, time);
    ALTER TABLE turns ADD COLUMN actions TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE turns ADD COLUMN attachments TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE turns ADD COLUMN notice TEXT;
    CREATE INDEX turns_by_session ON turns (session, id);
    CREATE TABLE files (
        id TEXT PRIMARY KEY, session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
        turn INTEGER, name TEXT NOT NULL, size INTEGER NOT NULL, content BLOB NOT NULL);
    CREATE INDEX files_by_session ON files (session, turn);
    ALTER TABLE writes ADD COLUMN sent_key TEXT;
    CREATE INDEX writes_by_digest ON writes (session, digest);
    ALTER TABLE approvals ADD COLUMN reason TEXT;
    ALTER TABLE approvals ADD COLUMN outcome TEXT;
    ALTER TABLE approvals ADD COLUMN detail TEXT;
    ALTER TABLE approvals ADD COLUMN told TEXT NOT NULL DEFAULT 'nothing';
    UPDATE approvals SET told = 'all' WHERE state IN ('used', 'rejected')
        OR expires < CAST(strftime('%s', 'now') AS REAL);
    CREATE INDEX approvals_to_tell ON approvals (created) WHERE told != 'all';
    CREATE INDEX approvals_by_call ON approvals (agent, tool, arguments);
    CREATE TABLE outbox (
        id INTEGER PRIMARY KEY AUTOINCREMENT, channel TEXT NOT NULL, address TEXT NOT NULL,
        session TEXT REFERENCES sessions ON DELETE CASCADE, turn INTEGER, approval TEXT,
        post TEXT NOT NULL, state TEXT NOT NULL, attempts INTEGER NOT NULL, due REAL NOT NULL,
        created REAL NOT NULL, remote_id TEXT, problem TEXT);
    CREATE INDEX outbox_by_state ON outbox (state, channel, address);
    CREATE INDEX outbox_by_session ON outbox (session);
    CREATE INDEX outbox_by_remote_id ON outbox (remote_id);
    CREATE TABLE pauses (agent TEXT PRIMARY KEY, operator TEXT NOT NULL, time REAL NOT NULL);
    CREATE TABLE usage (
        day TEXT NOT NULL, agent TEXT NOT NULL, account TEXT NOT NULL, model TEXT NOT NULL,
        requests INTEGER NOT NULL, input INTEGER NOT NULL, output INTEGER NOT NULL,
        cost REAL NOT NULL, PRIMARY KEY (day, agent, account, model));
    CREATE TABLE forgotten (hash TEXT NOT NULL, channel TEXT, time REAL NOT NULL);
    ALTER TABLE audit ADD COLUMN result TEXT NOT NULL DEFAULT '';
    ALTER TABLE audit ADD COLUMN link TEXT NOT NULL DEFAULT '';
    ALTER TABLE audit ADD COLUMN seal TEXT NOT NULL DEFAULT '';
    CREATE TABLE audit_chains (
        name TEXT PRIMARY KEY, start TEXT NOT NULL, start_seal TEXT NOT NULL, head TEXT NOT NULL)
    """,
)
