# The companion extension. It shares eventloom's library, and takes its version from eventloom.control.

# The install script is these files, in this order. The update repeats the routines.
ROUTER_ROUTINES = connections remote servers databases routed_functions migrations copies marks decisions
ROUTER_ROUTINES += draining_shards shards placement move_copy move_rollback moves administration backups old_copies deletion
ROUTER_ROUTINES += reconcile reconcile_migrations reconcile_removals reconcile_tenants keep_copy fleet removal status retired grants
ROUTER_INSTALL = preamble requirements tables $(ROUTER_ROUTINES)
ROUTER_UPDATE = update_preamble requirements from_0.1.0 $(ROUTER_ROUTINES) repairs_0.1.0

PG_CPPFLAGS += -I$(libpq_srcdir)
SHLIB_LINK += $(libpq)

router_script = extension/router/eventloom_router
DATA_built += $(router_script)--$(EXTVERSION).sql $(router_script)--0.1.0--$(EXTVERSION).sql $(router_script).control

router_default_goal := $(.DEFAULT_GOAL)

$(router_script)--$(EXTVERSION).sql: $(ROUTER_INSTALL:%=$(root)/extension/router/%.sql) $(root)/extension/router/router.mk
	$(join_scripts)

$(router_script)--0.1.0--$(EXTVERSION).sql: $(ROUTER_UPDATE:%=$(root)/extension/router/%.sql) $(root)/extension/router/router.mk
	$(join_scripts)

extension/router/eventloom_router.control: $(root)/extension/router/eventloom_router.control.in $(root)/eventloom.control
	@$(MKDIR_P) $(@D)
	sed 's/@VERSION@/$(EXTVERSION)/' $< > $@

# Including this file must not change what a bare `make` does.
.DEFAULT_GOAL := $(router_default_goal)
