-- The privileges for watching moves.

GRANT SELECT ON eventloom.move_status TO eventloom_admin;
GRANT EXECUTE ON FUNCTION eventloom._move_status TO eventloom_admin;
