-- The first argument of a function's second signature has this type, so that the server
-- prefers the first signature, whose argument is text, for every call that fits both.
CREATE DOMAIN eventloom.identifier AS text;
COMMENT ON DOMAIN eventloom.identifier IS 'Text, as the first argument of a function that has gained arguments.';
