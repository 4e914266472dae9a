# The goals that make a release. docs/development.md describes them.

HARNESS_GOALS += dist deb
.PHONY: dist deb freeze

package_default_goal := $(.DEFAULT_GOAL)

MAINTAINER ?= the eventloom authors
HOMEPAGE ?=
PACKAGE_DIR ?= .build/package
dist deb: export MAINTAINER := $(MAINTAINER)
dist deb: export HOMEPAGE := $(HOMEPAGE)

dist:
	@$(root)/extension/package/dist.sh '$(EXTVERSION)' '$(abspath $(PACKAGE_DIR))'

deb:
	@$(harness_packages) package
	@$(root)/extension/package/deb.sh '$(EXTVERSION)' '$(abspath $(PACKAGE_DIR))'

# A released script never changes: a later change to the schema needs a new version.
freeze: $(DATA_built)
	@$(MKDIR_P) $(root)/extension/versions
	@for script in $(filter %.sql,$(DATA_built)); do \
		frozen=$(root)/extension/versions/$${script##*/}; \
		if [ -e $$frozen ] && ! cmp -s $$script $$frozen; then \
			echo "$$frozen exists and differs; raise the version in eventloom.control" >&2; \
			exit 1; \
		fi; \
		cp $$script $$frozen && echo $$frozen || exit; \
	done

# Including this file must not change what a bare `make` does.
.DEFAULT_GOAL := $(package_default_goal)
