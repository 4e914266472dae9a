# An erasure and an append to the same stream never leave data behind.

setup { SELECT stream_version FROM eventloom.append('x', 0, NULL, jsonb_build_object('type', 'A', 'data', 1)); }
teardown { DROP EXTENSION eventloom; CREATE EXTENSION eventloom; }

session writer
step writer_begin { BEGIN; }
step append { SELECT stream_version FROM eventloom.append('x', 1, NULL, jsonb_build_object('type', 'B', 'data', 2)); }
step writer_commit { COMMIT; }
step read { SELECT type, data FROM eventloom.read_stream('x'); }

session eraser
step eraser_begin { BEGIN; }
step erase { SELECT eventloom.erase_stream('default', 'x', 'asked to'); }
step eraser_commit { COMMIT; }

permutation writer_begin append erase writer_commit read
permutation eraser_begin erase append eraser_commit read
