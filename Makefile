# PGXS build of eventloom and eventloom_router. Honours PG_CONFIG, DESTDIR and COPT.

root := $(patsubst %/,%,$(dir $(firstword $(MAKEFILE_LIST))))
EXTVERSION := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" $(root)/eventloom.control)

EXTENSION = eventloom
MODULE_big = eventloom
OBJS = $(patsubst $(root)/%.c,%.o,$(sort $(wildcard $(root)/extension/*/*.c)))
PG_CPPFLAGS = -iquote $(root)/extension -DEVENTLOOM_VERSION='"$(EXTVERSION)"'

# The install script is these files, in this order.
SOURCES = install/preamble base/schema_check install/library install/roles
SOURCES += $(addprefix base/, locks privileges identifier attempts)
SOURCES += $(addprefix store/, format checks audit types tables past vacuum registry installation head)
SOURCES += commit/commit
SOURCES += $(addprefix tenancy/, tables scope run_as lifecycle move_records retention policies protect global_keys)
SOURCES += $(addprefix definitions/, rules upcasters)
SOURCES += $(addprefix log/, types tables append read stored snapshots)
SOURCES += $(addprefix timers/, timers firing)
SOURCES += $(addprefix projections/, tables progress_tables checkpoints held places status history registrants)
SOURCES += $(addprefix projections/, registration administration upcasters steering rebuild finder runners consumers claims retired)
SOURCES += groups/groups
SOURCES += capture/capture
SOURCES += $(addprefix erasure/, erase redact)
SOURCES += $(addprefix maintenance/, rules removal archive expiry steps)
SOURCES += $(addprefix transfer/, tables import_events deletion rows row_keys row_sequences)
SOURCES += $(addprefix transfer/, restore_redactions export_format export handler_writes loaded_places import_tenant)
SOURCES += $(addprefix transfer/, restore_erasures restore_models restore_tenant)
SOURCES += $(addprefix transfer/, router_protocol move_tables move_replication)
SOURCES += $(addprefix transfer/, old_copies move_source move_target)
SOURCES += $(addprefix admin/, tables move_status monitoring blockers shard_readiness guarded_tables)
SOURCES += $(addprefix admin/, key_findings table_findings detour_findings role_findings)
SOURCES += $(addprefix admin/, handler_findings upcaster_findings capture_findings log_findings validator activation)
SOURCES += tenancy/ddl_guard
SOURCES += $(addprefix install/, retired policies grants)

# The update runs them again, but for those that make what 0.1.0 has already.
MADE_BY_0_1_0 = install/preamble base/schema_check install/roles %/types %/tables
UPDATE_START = versions/from_0.1.0/begin install/library base/locks versions/from_0.1.0/tables
UPDATE = $(UPDATE_START) $(filter-out $(MADE_BY_0_1_0) $(UPDATE_START),$(SOURCES))
UPDATE += versions/from_0.1.0/registrants

join_scripts = @$(MKDIR_P) $(@D) && cat $(filter %.sql,$^) > $@

DATA_built = extension/eventloom--$(EXTVERSION).sql extension/eventloom--0.1.0--$(EXTVERSION).sql
DATA = $(patsubst $(root)/%,%,$(filter-out %--$(EXTVERSION).sql,$(wildcard $(root)/extension/versions/eventloom*--*--*.sql)))

REGRESS = $(basename $(notdir $(sort $(wildcard $(root)/sql/*.sql))))
REGRESS_OPTS = --load-extension=eventloom
ISOLATION = $(basename $(notdir $(sort $(wildcard $(root)/test/isolation/specs/*.spec))))
ISOLATION_OPTS = --inputdir=$(root)/test/isolation --load-extension=eventloom

include $(root)/test/harness/targets.mk
-include $(root)/extension/router/router.mk
-include $(root)/extension/package/package.mk

ifneq ($(filter-out $(HARNESS_GOALS),$(or $(MAKECMDGOALS),all)),)
PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)

# JIT inlining gains nothing from this library, and would make clang a build dependency.
override with_llvm = no
include $(PGXS)

# The server's own copy is used where the linker allows that.
ifneq ($(PORTNAME),linux)
SHLIB_LINK += $(filter -lzstd,$(LIBS))
endif
ifeq ($(PORTNAME),linux)
SHLIB_LINK += -Wl,--version-script=$(root)/extension/install/exports.map
endif

$(OBJS): $(wildcard $(root)/extension/*/*.h) $(root)/eventloom.control
$(OBJS): | object-directories
.PHONY: object-directories
object-directories:
	@$(MKDIR_P) $(sort $(dir $(OBJS)))

extension/eventloom--$(EXTVERSION).sql: $(SOURCES:%=$(root)/extension/%.sql) $(root)/Makefile
	$(join_scripts)

extension/eventloom--0.1.0--$(EXTVERSION).sql: $(UPDATE:%=$(root)/extension/%.sql) $(root)/Makefile
	$(join_scripts)
endif
