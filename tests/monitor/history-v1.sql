-- A dump of a history in format 1. It must never change.
PRAGMA application_id = 1414548563;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE contributors (name TEXT PRIMARY KEY, block_seconds REAL NOT NULL, last_served REAL NOT NULL);
INSERT INTO "contributors" VALUES('Ada',120.0,1728043200.0);
INSERT INTO "contributors" VALUES('…b',120.0,1728043200.0);
CREATE TABLE models (id TEXT PRIMARY KEY, description TEXT NOT NULL, last_served REAL NOT NULL);
INSERT INTO "models" VALUES('7200c2233c3fd0ce','{"id":"7200c2233c3fd0ce","name":"m","repository":null,"revision":null,"fingerprint":"m","dht_prefix":"","num_blocks":8}',1728043200.0);
CREATE TABLE samples (
    model TEXT NOT NULL REFERENCES models ON DELETE CASCADE, step INTEGER NOT NULL, time INTEGER NOT NULL,
    watched REAL NOT NULL, healthy REAL NOT NULL, servers REAL NOT NULL, speed REAL NOT NULL, capacity REAL NOT NULL,
    PRIMARY KEY (model, step, time)
) WITHOUT ROWID;
INSERT INTO "samples" VALUES('7200c2233c3fd0ce',60,1728043200,30.0,30.0,60.0,7.14285714285714448115e+02,3000.0);
INSERT INTO "samples" VALUES('7200c2233c3fd0ce',3600,1728043200,30.0,30.0,60.0,7.14285714285714448115e+02,3000.0);
COMMIT;
