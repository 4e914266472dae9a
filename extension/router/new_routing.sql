GRANT EXECUTE ON FUNCTION eventloom_router.claim_tenant TO eventloom_reader;
