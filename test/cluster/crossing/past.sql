-- What the application does differently since events can be removed. 0.1.0 and the router's campaign remove none.

SET ROLE shop;

-- Handlers run in a provisioning tenant too, where first_version is refused.
CREATE OR REPLACE FUNCTION first_left(stream text) RETURNS bigint STABLE
    RETURN 1 + coalesce((SELECT r.stream_version FROM eventloom.removed_streams r
                         WHERE (r.tenant, r.stream) = (current_setting('eventloom.tenant'), $1)), 0);

CREATE OR REPLACE FUNCTION count_removed() RETURNS bigint STABLE
    RETURN (SELECT coalesce(sum(eventloom.first_version(stream) - 1), 0) FROM eventloom.list_streams(max_count => NULL));

RESET ROLE;
