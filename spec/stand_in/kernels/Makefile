# Compiles the gem's kernels for the CPU: a library in $(OUT) for each module that a GPU of compute capability 8.0 loads,
# and for those of multicast.
# It also builds the UCX that takes their memory.
KERNELS := ../../../kernels
MODULES ?= $(patsubst %.ptx.gz,%,$(filter %_70.ptx.gz multicast_%,$(shell tar -tf $(KERNELS)/cuda.tar)))

# Without contraction, the arithmetic rounds where a GPU's does.
FLAGS := -std=c++20 -O1 -ffp-contract=off -fno-strict-aliasing -fno-exceptions -fvisibility=hidden -fPIC -shared
WARNINGS := -Wall -Wno-parentheses -Wno-sign-compare -Wno-unused-function -Wno-maybe-uninitialized -Werror

name = $(word 1,$(subst _, ,$*))
element = $(word 2,$(subst _, ,$*))

all: $(MODULES:%=$(OUT)/%.so) $(OUT)/libucp.so.0

$(OUT)/libucp.so.0: ../adapter.cpp
	@mkdir -p $(OUT)
	$(CXX) -O1 -fPIC -shared $(WARNINGS) $< -o $@ -Wl,--no-as-needed -lucp

$(OUT)/%.so: $(wildcard * $(KERNELS)/*.cu $(KERNELS)/*.cuh)
	@mkdir -p $(OUT)
	$(CXX) $(FLAGS) $(WARNINGS) $(EXTRA) -I. -I$(KERNELS) -DSOURCE='"$(name).cu"' -DNAME=$(name) -DELEMENT=$(element) module.cpp -o $@
