# Each target installs what it lacks. PG picks the version of the private server: 15, 16, 17 or 18.

TARGETS = demo test install package bench fuzz regress neighbours stress lint
.PHONY: help $(TARGETS)

help:
	@echo 'make demo      build, start a throwaway server, and compare with stock'
	@echo 'make test      run the tests against a private server; ASSERT=1 takes one with assertions'
	@echo 'make install   install for the server of PG_CONFIG'
	@echo 'make package   build a .deb and a tarball for the server of PG_CONFIG, in dist/'
	@echo 'make bench     make the figures of docs/benchmarks.md; ONLY=name picks some, SCALE=n enlarges them'
	@echo 'make fuzz      compare random queries with stock, for FUZZ_SECONDS or FUZZ_QUERIES, from schema FUZZ_SEED'
	@echo "make regress   run PostgreSQL's own suites on our nodes, on a server with assertions; ONLY=name picks a variant"
	@echo 'make neighbours  test beside the Citus and TimescaleDB that the server of PG_CONFIG has; BENCH=1 times instead'
	@echo 'make stress    run the slow tests; ONLY=name picks some'
	@echo 'make lint      check formatting and lints'

$(TARGETS):
	@scripts/make.sh $@
