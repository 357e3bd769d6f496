-- A store of format 1: one finished run, and one paused for an approval.
-- Every later version must open and resume it, so this file is never written again.
PRAGMA application_id = 1383362165;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE batches (
    place INTEGER PRIMARY KEY,
    checksum INTEGER NOT NULL,
    lines TEXT NOT NULL
);
INSERT INTO "batches" VALUES(4294967297,1804484602,'{"is":"seed","writes":[["orders",[7],"set"]]}');
INSERT INTO "batches" VALUES(4294967298,3490968649,'{"is":"run","run_id":"1a2adc35e1fab98b21720262312","message":"Refund order 7, which never arrived","time":1798211591.712,"shared":[["app:currency","EUR","set"],["user:name","Inês","set"]]}');
INSERT INTO "batches" VALUES(4294967301,2285768208,'{"is":"call","key":"0","what":"call desk"}
{"is":"request","key":"0.0","agent":"desk","usage":{"requests":1},"model":"function","messages":[{"role":"user","text":"@1"}],"tools":[{"name":"refund","description":"","parameters":{"additionalProperties":false,"properties":{"amount":{"type":"integer"}},"required":["amount"],"type":"object"}}]}
{"is":"done","key":"0.0","what":"model","effects":[{"role":"assistant","agent":"desk","tool_calls":[{"name":"refund","arguments":{"amount":5},"id":"KASFLoXdA"}]}]}');
INSERT INTO "batches" VALUES(4294967302,2528394284,'{"is":"ask","key":"0.1","what":"tool refund #195102b2ca97","pending":{"id":"88483211fa40","kind":"approval","agent":"desk","path":["desk"],"prompt":"Allow refund?","tool":"refund","arguments":{"amount":5}}}');
INSERT INTO "batches" VALUES(4294967303,1046876667,'{"is":"stop","status":"paused","seconds":0.174}');
INSERT INTO "batches" VALUES(4294967305,3486907165,'{"is":"decide","id":"88483211fa40","decision":{"type":"allow"},"time":1798211591.889}
{"is":"resume","time":1798211591.889}');
INSERT INTO "batches" VALUES(4294967306,3388754254,'{"is":"attempt","key":"0.1","what":"@4","path":["desk"],"tool":"refund","arguments":{"amount":5}}');
INSERT INTO "batches" VALUES(4294967307,3346763743,'{"is":"done","key":"0.1","what":"@4","result":{},"effects":[{"role":"tool","text":"Paid 5","agent":"desk","call_id":"KASFLoXdA"}]}');
INSERT INTO "batches" VALUES(4294967309,2702419242,'{"is":"request","key":"0.2","agent":"desk","usage":{"requests":1},"base":1,"keep":1,"messages":["@3","@5"]}
{"is":"done","key":"0.2","what":"model","effects":[{"role":"assistant","text":"Paid 5","agent":"desk"}]}');
INSERT INTO "batches" VALUES(4294967310,1415037556,'{"is":"done","key":"0","what":"call desk","result":{"text":"Paid 5","agent":"desk"},"effects":[0,1,2]}');
INSERT INTO "batches" VALUES(4294967311,2632961921,'{"is":"stop","status":"ok","seconds":0.18,"effects":[0]}');
INSERT INTO "batches" VALUES(4294967312,640700861,'{"is":"run","run_id":"1a2adc35edab6a65dfbb3c06121","message":"@@desk and order 8","time":1798211591.899,"writes":[["orders",[8],0]]}');
INSERT INTO "batches" VALUES(4294967315,3389125207,'{"is":"call","key":"0","what":"call desk"}
{"is":"request","key":"0.0","agent":"desk","usage":{"requests":1},"base":2,"keep":3,"messages":["@6",{"role":"user","text":"@@desk and order 8"}]}
{"is":"done","key":"0.0","what":"model","effects":[{"role":"assistant","agent":"desk","tool_calls":[{"name":"refund","arguments":{"amount":5},"id":"mAo5rCvkJ"}]}]}');
INSERT INTO "batches" VALUES(4294967316,362859462,'{"is":"ask","key":"0.1","what":"@4","pending":{"id":"905557bc9e92","kind":"approval","agent":"desk","path":["desk"],"prompt":"Allow refund?","tool":"refund","arguments":{"amount":5}}}');
INSERT INTO "batches" VALUES(4294967317,2273118269,'{"is":"stop","status":"paused","seconds":0.001}');
CREATE TABLE sessions (
    number INTEGER PRIMARY KEY,
    app_name TEXT NOT NULL,
    user_id TEXT NOT NULL,
    id TEXT NOT NULL,
    uid TEXT NOT NULL,
    status TEXT NOT NULL,
    run_id TEXT NOT NULL,
    updated REAL NOT NULL,
    records INTEGER NOT NULL,
    fence INTEGER NOT NULL DEFAULT 0,
    token INTEGER,
    system TEXT,
    pid INTEGER,
    renewed REAL,
    cancelled INTEGER NOT NULL DEFAULT 0,
    UNIQUE (app_name, id)
);
INSERT INTO "sessions" VALUES(1,'app','user','s','1a2adc35dfd2f8d1d427db4451b','paused','1a2adc35edab6a65dfbb3c06121',1.79821159190060257909e+09,21,3,NULL,NULL,NULL,NULL,0);
CREATE TABLE shared (
    app_name TEXT NOT NULL,
    user_id TEXT NOT NULL,
    key TEXT NOT NULL,
    checksum INTEGER NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (app_name, user_id, key)
) WITHOUT ROWID;
INSERT INTO "shared" VALUES('app','','app:currency',848106425,'"EUR"');
INSERT INTO "shared" VALUES('app','user','user:name',851865976,'"Inês"');
CREATE INDEX sessions_by_user ON sessions (app_name, user_id, id);
CREATE INDEX sessions_unsettled ON sessions (app_name, id) WHERE status NOT IN ('new', 'ok', 'cancelled');
COMMIT;
