"""The tables that an edge's index and a mirror's have in common. These scripts are released, and never change.

Each of the two databases has a list of migrations that starts with them: EDGE_MIGRATIONS and MIRROR_MIGRATIONS.
"""

# A header in a pack has 86 bytes. `live` counts the bytes of a pack that are not zeros.
_COUNT = """INSERT INTO totals VALUES ({0}.kind, 1, {0}.size)
    ON CONFLICT DO UPDATE SET count = count {1} 1, size = size {1} {0}.size;
    UPDATE packs SET live = live {1} ({0}.size + 86) WHERE id = {0}.pack;"""
_SUM_PACKS = "BEGIN UPDATE settings SET value = value + {} WHERE name = 'pack_bytes'; END"

COMMON_TABLES = f"""
CREATE TABLE settings (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
CREATE TABLE packs (id INTEGER PRIMARY KEY, name TEXT UNIQUE, size INT, live INT);
CREATE TABLE blobs (id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind INT, cid BLOB UNIQUE, tag BLOB, size INT, pack INT, offset INT);
CREATE INDEX blobs_by_tag ON blobs (tag);
CREATE INDEX blobs_by_pack ON blobs (pack);
CREATE INDEX blobs_by_kind ON blobs (kind) WHERE kind > 1;
CREATE TABLE totals (kind INTEGER PRIMARY KEY, count INT, size INT);
CREATE TABLE shreds (pack TEXT, offset INT, length INT);
CREATE TABLE missing (cid BLOB PRIMARY KEY, kind INT, tag BLOB) WITHOUT ROWID;
CREATE INDEX missing_by_tag ON missing (tag);
CREATE TRIGGER added AFTER INSERT ON blobs BEGIN {_COUNT.format("new", "+")} END;
CREATE TRIGGER removed AFTER DELETE ON blobs BEGIN {_COUNT.format("old", "-")} END;
CREATE TRIGGER moved AFTER UPDATE ON blobs BEGIN {_COUNT.format("old", "-")} {_COUNT.format("new", "+")} END;
INSERT INTO settings VALUES ('pack_bytes', 0);
CREATE TRIGGER pack_INSERT AFTER INSERT ON packs {_SUM_PACKS.format("new.size")};
CREATE TRIGGER pack_UPDATE AFTER UPDATE OF size ON packs {_SUM_PACKS.format("new.size - old.size")};
CREATE TRIGGER pack_DELETE AFTER DELETE ON packs {_SUM_PACKS.format("-old.size")};
CREATE TABLE orders (cid BLOB PRIMARY KEY, tag BLOB, epoch INT, number INT, action TEXT) WITHOUT ROWID;
CREATE INDEX orders_by_tag ON orders (tag);
CREATE TABLE cursors (edge BLOB PRIMARY KEY, epoch BLOB, seq INT) WITHOUT ROWID;
"""
ADD_CURSOR_NONCE = "ALTER TABLE cursors ADD COLUMN nonce BLOB DEFAULT x''"
