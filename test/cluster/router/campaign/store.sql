-- Two tables whose replica identities lack the tenant: one has a global key, and the other has no key.

SET ROLE shop;

-- Each shard draws keys of its own residue, and the dedicated databases share the third.
CREATE TABLE tickets (id bigserial PRIMARY KEY, tenant text NOT NULL, seat int, terms text);
ALTER SEQUENCE tickets_id_seq INCREMENT 3 RESTART 3;
ALTER TABLE tickets ALTER terms SET STORAGE EXTERNAL;
CREATE INDEX ON tickets (tenant);

CREATE TABLE scribbles (tenant text NOT NULL, page int, line text);
CREATE INDEX ON scribbles (tenant);

SELECT eventloom.protect_table('tickets'), eventloom.protect_table('scribbles');
SELECT eventloom.declare_global_key('tickets', 'tickets_pkey', 'it is a serial');
SELECT eventloom.create_projection(name, 1, mode => 'external') FROM unnest('{courier, probe}'::text[]) name;

RESET ROLE;
GRANT SELECT, INSERT, UPDATE, DELETE ON tickets, scribbles TO eventloom_writer;
GRANT USAGE ON tickets_id_seq TO eventloom_writer;
