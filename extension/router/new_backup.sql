GRANT EXECUTE ON PROCEDURE eventloom_router.restore_tenant TO eventloom_admin;
