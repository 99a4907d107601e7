# Compiles the gem's kernels for the CPU: a library in $(OUT) for each module that a GPU of compute capability 8.0 loads.
KERNELS := ../../../kernels
MODULES ?= $(patsubst %.ptx.gz,%,$(filter %_70.ptx.gz,$(shell tar -tf $(KERNELS)/cuda.tar)))

# Without contraction, the arithmetic rounds where a GPU's does.
FLAGS := -std=c++20 -O1 -ffp-contract=off -fno-strict-aliasing -fno-exceptions -fvisibility=hidden -fPIC -shared
WARNINGS := -Wall -Wno-parentheses -Wno-sign-compare -Wno-unused-function -Wno-maybe-uninitialized -Werror

name = $(word 1,$(subst _, ,$*))
element = $(word 2,$(subst _, ,$*))

all: $(MODULES:%=$(OUT)/%.so)

$(OUT)/%.so: $(wildcard * $(KERNELS)/*.cu $(KERNELS)/*.cuh)
	@mkdir -p $(OUT)
	$(CXX) $(FLAGS) $(WARNINGS) $(EXTRA) -I. -I$(KERNELS) -DSOURCE='"$(name).cu"' -DNAME=$(name) -DELEMENT=$(element) module.cpp -o $@
