# PGXS build of eventloom and eventloom_router. Honours PG_CONFIG, DESTDIR and COPT.

root := $(patsubst %/,%,$(dir $(firstword $(MAKEFILE_LIST))))
EXTVERSION := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" $(root)/eventloom.control)

EXTENSION = eventloom
MODULE_big = eventloom
OBJS = $(patsubst $(root)/%.c,%.o,$(sort $(wildcard $(root)/extension/src/*.c $(root)/extension/src/*/*.c)))
PG_CPPFLAGS = -I$(root)/extension/src -DEVENTLOOM_VERSION='"$(EXTVERSION)"'

# The install script is these files, in this order.
SCHEMA = preamble types support scope events append read snapshots erase import_events \
	audit tenancy projections runners consumers protect capture monitoring shards deletion \
	records export routed policies validator revoke grants

DATA_built = extension/eventloom--$(EXTVERSION).sql
DATA = $(patsubst $(root)/%,%,$(wildcard $(root)/extension/versions/eventloom*--*--*.sql))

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

ifeq ($(PORTNAME),linux)
SHLIB_LINK += -Wl,--version-script=$(root)/extension/src/exports.map
endif

$(OBJS): $(wildcard $(root)/extension/src/*.h $(root)/extension/src/*/*.h) $(root)/eventloom.control
$(OBJS): | object-directories
.PHONY: object-directories
object-directories:
	@$(MKDIR_P) $(sort $(dir $(OBJS)))

extension/eventloom--$(EXTVERSION).sql: $(SCHEMA:%=$(root)/extension/schema/%.sql) $(root)/Makefile
	@$(MKDIR_P) $(@D)
	cat $(filter %.sql,$^) > $@
endif
