-- A dump of the database that version 0.1.0 wrote for this folder.
BEGIN TRANSACTION;
CREATE TABLE approvals (
        id TEXT PRIMARY KEY, session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
        turn INTEGER, agent TEXT NOT NULL, tool TEXT NOT NULL, arguments TEXT NOT NULL,
        account TEXT NOT NULL, channel TEXT NOT NULL, sender TEXT NOT NULL, state TEXT NOT NULL,
        created REAL NOT NULL, expires REAL NOT NULL, approver TEXT, decided REAL);
INSERT INTO "approvals" VALUES('f3aa3b64308145d7','a98f329e5e7e956969eda3afb2a918ca',5,'billing','refund','{"amount":80,"order":"old-pending"}','billing-user','slack','101','pending',1.79861861523051261898e+09,1.79864741523051261903e+09,NULL,NULL);
INSERT INTO "approvals" VALUES('8cff0dfbc6dfff84','959b4ea9770f993e9e590138dda6aab7',4,'billing','refund','{"amount":70,"order":"old-paid"}','billing-user','slack','101','used',1.79861861544477772715e+09,1.79864741544477772707e+09,'approver',1.7986186156001310348e+09);
CREATE TABLE audit (
        id INTEGER PRIMARY KEY, time REAL NOT NULL, action TEXT NOT NULL, target TEXT NOT NULL,
        account TEXT NOT NULL, channel TEXT NOT NULL, sender TEXT NOT NULL, agent TEXT NOT NULL,
        session TEXT NOT NULL, arguments TEXT NOT NULL, passed TEXT NOT NULL,
        outcome TEXT NOT NULL, layer TEXT, code TEXT, reason TEXT);
INSERT INTO "audit" VALUES(1,1.79861861381858325007e+09,'open','','staff','api','staff','ops','68efc74e19f374dddb42990ff20d8fd2','','tenant route session','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(2,1.79861861425336647035e+09,'call','write_file','staff','api','staff','ops','68efc74e19f374dddb42990ff20d8fd2','{"content":"last week''s figures","path":"report.txt"}','tenant route session workspace execution tool','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(3,1.79861861436272168156e+09,'message','1','staff','api','staff','ops','68efc74e19f374dddb42990ff20d8fd2','','tenant route session workspace','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(4,1.79861861477758049965e+09,'turn','1','staff','api','staff','ops','68efc74e19f374dddb42990ff20d8fd2','','tenant route session workspace external','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(5,1.7986186148351745606e+09,'message','2','support-user','whatsapp','34600','support','f3bf6fc27b01e062692959d00d26850d','','tenant route session','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(6,1.79861861491056966785e+09,'message','3','billing-user','slack','101','billing','959b4ea9770f993e9e590138dda6aab7','','tenant route session','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(7,1.79861861495218181613e+09,'turn','2','support-user','whatsapp','34600','support','f3bf6fc27b01e062692959d00d26850d','','tenant route session workspace external','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(8,1.79861861500479531294e+09,'message','4','billing-user','slack','101','billing','959b4ea9770f993e9e590138dda6aab7','','tenant route session','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(9,1.7986186150720317364e+09,'message','5','billing-user','slack','101','billing','a98f329e5e7e956969eda3afb2a918ca','','tenant route session','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(10,1.798618615124505043e+09,'call','write_memory','billing-user','slack','101','billing','959b4ea9770f993e9e590138dda6aab7','{"key":"card","text":"my private note"}','tenant route session workspace tool','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(11,1.79861861520216488835e+09,'reply','2','support-user','whatsapp','34600','support','f3bf6fc27b01e062692959d00d26850d','{"to":"34600"}','tenant route session workspace external','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(12,1.79861861525800251961e+09,'call','refund','billing-user','slack','101','billing','a98f329e5e7e956969eda3afb2a918ca','{"amount":80,"order":"old-pending"}','tenant route session workspace','refused','tool','approval_required','this call waits for an approver. It runs once approved.');
INSERT INTO "audit" VALUES(13,1.79861861525994849208e+09,'turn','3','billing-user','slack','101','billing','959b4ea9770f993e9e590138dda6aab7','','tenant route session workspace external','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(14,1.79861861531933021549e+09,'turn','5','billing-user','slack','101','billing','a98f329e5e7e956969eda3afb2a918ca','','tenant route session workspace external','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(15,1.79861861538115358353e+09,'reply','5','billing-user','slack','101','billing','a98f329e5e7e956969eda3afb2a918ca','{"channel":"C1","thread_ts":"1.1"}','tenant route session workspace external','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(16,1.79861861539542794222e+09,'reply','3','billing-user','slack','101','billing','959b4ea9770f993e9e590138dda6aab7','{"channel":"D101"}','tenant route session workspace external','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(17,1.79861861547275090214e+09,'call','refund','billing-user','slack','101','billing','959b4ea9770f993e9e590138dda6aab7','{"amount":70,"order":"old-paid"}','tenant route session workspace','refused','tool','approval_required','this call waits for an approver. It runs once approved.');
INSERT INTO "audit" VALUES(18,1.79861861548825764656e+09,'turn','4','billing-user','slack','101','billing','959b4ea9770f993e9e590138dda6aab7','','tenant route session workspace external','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(19,1.79861861554737401005e+09,'reply','4','billing-user','slack','101','billing','959b4ea9770f993e9e590138dda6aab7','{"channel":"D101"}','tenant route session workspace external','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(20,1.79861861562649798392e+09,'approve','8cff0dfbc6dfff84','approver','api','approver','billing','959b4ea9770f993e9e590138dda6aab7','{"refund":{"amount":70,"order":"old-paid"}}','tenant route tool','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(21,1.79861861562882757183e+09,'call','refund','billing-user','slack','101','billing','959b4ea9770f993e9e590138dda6aab7','{"amount":70,"order":"old-paid"}','tenant route session workspace tool external','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(22,1.79861861576665496825e+09,'turn','6','billing-user','slack','101','billing','959b4ea9770f993e9e590138dda6aab7','','tenant route session workspace external','done',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(23,1.79861861581469321255e+09,'open','','','','','','','','tenant','refused','route','no_credential','send the header "Authorization: Bearer TOKEN".');
INSERT INTO "audit" VALUES(24,1.79861861583426046367e+09,'reply','6','billing-user','slack','101','billing','959b4ea9770f993e9e590138dda6aab7','{"channel":"D101"}','tenant route session workspace external','done',NULL,NULL,NULL);
CREATE TABLE events (
        channel TEXT NOT NULL, id TEXT NOT NULL, time REAL NOT NULL, PRIMARY KEY (channel, id));
INSERT INTO "events" VALUES('whatsapp','wamid.1000',1.79861861482571983332e+09);
INSERT INTO "events" VALUES('slack','D101/1700000000.001001',1.79861861490299439429e+09);
INSERT INTO "events" VALUES('slack','D101/1700000000.001002',1.79861861499175953865e+09);
INSERT INTO "events" VALUES('slack','C1/1.1',1.79861861506170845033e+09);
CREATE TABLE logins (
        hash TEXT PRIMARY KEY, csrf TEXT NOT NULL, token TEXT,
        account TEXT NOT NULL, channel TEXT NOT NULL, sender TEXT NOT NULL, expires REAL NOT NULL);
CREATE TABLE memory (
        agent TEXT NOT NULL, owner TEXT NOT NULL, key TEXT NOT NULL, text TEXT NOT NULL,
        PRIMARY KEY (agent, owner, key));
INSERT INTO "memory" VALUES('billing','["billing-user","slack","101"]','card','my private note');
CREATE TABLE owner (tenant TEXT NOT NULL);
INSERT INTO "owner" VALUES('acme');
CREATE TABLE participants (
        session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE, sender TEXT NOT NULL,
        joined REAL NOT NULL, PRIMARY KEY (session, sender));
INSERT INTO "participants" VALUES('68efc74e19f374dddb42990ff20d8fd2','staff',1.79861861381085038182e+09);
INSERT INTO "participants" VALUES('f3bf6fc27b01e062692959d00d26850d','34600',1.7986186148258736133e+09);
INSERT INTO "participants" VALUES('959b4ea9770f993e9e590138dda6aab7','101',1.79861861490316605571e+09);
INSERT INTO "participants" VALUES('a98f329e5e7e956969eda3afb2a918ca','101',1.79861861506186151505e+09);
CREATE TABLE sessions (
        id TEXT PRIMARY KEY, agent TEXT NOT NULL, account TEXT NOT NULL, channel TEXT NOT NULL,
        conversation TEXT NOT NULL, owner TEXT NOT NULL, opener TEXT NOT NULL,
        created REAL NOT NULL, active REAL NOT NULL, state TEXT NOT NULL);
INSERT INTO "sessions" VALUES('68efc74e19f374dddb42990ff20d8fd2','ops','staff','api','chat','staff','staff',1.79861861381085038182e+09,1.79861861433465051651e+09,'open');
INSERT INTO "sessions" VALUES('f3bf6fc27b01e062692959d00d26850d','support','support-user','whatsapp','34600','','34600',1.7986186148258736133e+09,1.79861861482599401469e+09,'open');
INSERT INTO "sessions" VALUES('959b4ea9770f993e9e590138dda6aab7','billing','billing-user','slack','D101','','101',1.79861861490316605571e+09,1.7986186156288053989e+09,'open');
INSERT INTO "sessions" VALUES('a98f329e5e7e956969eda3afb2a918ca','billing','billing-user','slack','C1/1.1','','101',1.79861861506186151505e+09,1.79861861506198692319e+09,'open');
CREATE TABLE tokens (
        id TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, account TEXT NOT NULL,
        created REAL NOT NULL, expires REAL, revoked REAL);
INSERT INTO "tokens" VALUES('6f8a331777e4','7fcada833de2220173f234aa0599950467a888309f11ea47c9eab03eda9442c1','approver',1.79861861058375477797e+09,NULL,NULL);
INSERT INTO "tokens" VALUES('5443d402fff4','7e78324e2f3228d1e1433c201b40fc8d564ae6129e7a9aaec511f17f8b4fa4d1','staff',1798618610.64265,NULL,NULL);
INSERT INTO "tokens" VALUES('bdee2f994090','bdc427b40582106e2209fbddc446fbf7aa722365bbe75197050d2a3684303174','billing-user',1.79861861073837947847e+09,NULL,NULL);
INSERT INTO "tokens" VALUES('8dafe61c29ee','a2c78f0f80c249c5f3770252f021d67fb4b4ec9aef10b2d81ee0c33890b69c61','staff',1.79861861081676125523e+09,NULL,1.79861861081676125523e+09);
CREATE TABLE turns (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE, key TEXT,
        sender TEXT NOT NULL, text TEXT NOT NULL, resources TEXT NOT NULL, address TEXT NOT NULL,
        approval TEXT, steps TEXT NOT NULL, state TEXT NOT NULL, reply TEXT, refusal TEXT,
        received REAL NOT NULL, answered REAL, UNIQUE (session, key));
INSERT INTO "turns" VALUES(1,'68efc74e19f374dddb42990ff20d8fd2',NULL,'staff','hello','[]','{}',NULL,'[]','done','heard hello',NULL,1.7986186143487560749e+09,1.79861861477780127522e+09);
INSERT INTO "turns" VALUES(2,'f3bf6fc27b01e062692959d00d26850d',NULL,'34600','where is my parcel','[]','{"to":"34600"}',NULL,'[]','done','heard 34600: where is my parcel',NULL,1.79861861482617735861e+09,1.79861861495235061643e+09);
INSERT INTO "turns" VALUES(3,'959b4ea9770f993e9e590138dda6aab7',NULL,'101','DO [["write_memory", {"key": "card", "text": "my private note"}]]','[]','{"channel":"D101"}',NULL,'[{"content":null,"role":"assistant","tool_calls":[{"function":{"arguments":"{\"key\": \"card\", \"text\": \"my private note\"}","name":"write_memory"},"id":"c0","type":"function"}]},{"content":"{\"key\":\"card\"}","role":"tool","tool_call_id":"c0"}]','done','[{"key": "card"}]',NULL,1798618614.90338,1.79861861526004052158e+09);
INSERT INTO "turns" VALUES(4,'959b4ea9770f993e9e590138dda6aab7',NULL,'101','DO [["refund", {"order": "old-paid", "amount": 70}]]','[]','{"channel":"D101"}',NULL,'[{"content":null,"role":"assistant","tool_calls":[{"function":{"arguments":"{\"order\": \"old-paid\", \"amount\": 70}","name":"refund"},"id":"c0","type":"function"}]},{"content":"{\"approval\":{\"expires\":1798647415.4447777,\"id\":\"8cff0dfbc6dfff84\"},\"denied\":{\"code\":\"approval_required\",\"layer\":\"tool\",\"reason\":\"this call waits for an approver. It runs once approved.\"}}","role":"tool","tool_call_id":"c0"}]','done','[{"approval": {"expires": 1798647415.4447777, "id": "8cff0dfbc6dfff84"}, "denied": {"code": "approval_required", "layer": "tool", "reason": "this call waits for an approver. It runs once approved."}}]',NULL,1.79861861500090909008e+09,1.79861861548845028881e+09);
INSERT INTO "turns" VALUES(5,'a98f329e5e7e956969eda3afb2a918ca',NULL,'101','DO [["refund", {"order": "old-pending", "amount": 80}]]','[]','{"channel":"C1","thread_ts":"1.1"}',NULL,'[{"content":null,"role":"assistant","tool_calls":[{"function":{"arguments":"{\"order\": \"old-pending\", \"amount\": 80}","name":"refund"},"id":"c0","type":"function"}]},{"content":"{\"approval\":{\"expires\":1798647415.2305126,\"id\":\"f3aa3b64308145d7\"},\"denied\":{\"code\":\"approval_required\",\"layer\":\"tool\",\"reason\":\"this call waits for an approver. It runs once approved.\"}}","role":"tool","tool_call_id":"c0"}]','done','[{"approval": {"expires": 1798647415.2305126, "id": "f3aa3b64308145d7"}, "denied": {"code": "approval_required", "layer": "tool", "reason": "this call waits for an approver. It runs once approved."}}]',NULL,1.79861861506213426597e+09,1.7986186153195049763e+09);
INSERT INTO "turns" VALUES(6,'959b4ea9770f993e9e590138dda6aab7',NULL,'101','[An approver has approved your call to refund.]','[]','{"channel":"D101"}','8cff0dfbc6dfff84','[{"content":null,"role":"assistant","tool_calls":[{"function":{"arguments":"{\"amount\":70,\"order\":\"old-paid\"}","name":"refund"},"id":"707234e96","type":"function"}]},{"content":"{\"body\":{\"ok\":true},\"status\":201}","role":"tool","tool_call_id":"707234e96"}]','done','[{"body": {"ok": true}, "status": 201}]',NULL,1.79861861560037374499e+09,1.79861861576682281489e+09);
CREATE TABLE writes (
        session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE, key TEXT NOT NULL,
        turn INTEGER, digest TEXT NOT NULL, state TEXT NOT NULL, result TEXT, doubted REAL,
        PRIMARY KEY (session, key));
INSERT INTO "writes" VALUES('959b4ea9770f993e9e590138dda6aab7','turn 3, step 1',3,'358e1055daefecadb3af419e0e9325e5958d584086819d8a07cdad011fd76b95','done','{"key":"card"}',NULL);
INSERT INTO "writes" VALUES('959b4ea9770f993e9e590138dda6aab7','turn 6, step 1',6,'e630ba9e1b7902bb65dc0840e978c71cf6ddb200dabfa938bb38f560d2048914','done','{"body":{"ok":true},"status":201}',NULL);
CREATE UNIQUE INDEX open_sessions ON sessions (account, channel, owner, agent, conversation)
        WHERE state = 'open';
CREATE INDEX sessions_by_state ON sessions (state, active);
CREATE INDEX turns_by_state ON turns (state, session);
CREATE INDEX approvals_by_session ON approvals (session, state);
CREATE INDEX audit_by_session ON audit (session);
CREATE INDEX audit_of_strangers ON audit (id) WHERE account = '';
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('turns',6);
COMMIT;
PRAGMA user_version = 2;
