GRANT EXECUTE ON PROCEDURE eventloom.restore_tenant TO eventloom_admin;
