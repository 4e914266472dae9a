# The companion extension. It is SQL, and takes its version from eventloom.control.

ROUTER_SCHEMA = registry remote servers routed migrations placement moves administration grants

DATA_built += extension/router/eventloom_router--$(EXTVERSION).sql extension/router/eventloom_router.control

router_default_goal := $(.DEFAULT_GOAL)

extension/router/eventloom_router--$(EXTVERSION).sql: $(ROUTER_SCHEMA:%=$(root)/extension/router/%.sql) $(root)/extension/router/router.mk
	@$(MKDIR_P) $(@D)
	cat $(filter %.sql,$^) > $@

extension/router/eventloom_router.control: $(root)/extension/router/eventloom_router.control.in $(root)/eventloom.control
	@$(MKDIR_P) $(@D)
	sed 's/@VERSION@/$(EXTVERSION)/' $< > $@

# Including this file must not change what a bare `make` does.
.DEFAULT_GOAL := $(router_default_goal)
