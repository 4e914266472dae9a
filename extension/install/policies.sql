-- Row-level security on our tables, once all of them exist.

SELECT eventloom._set_policies();
