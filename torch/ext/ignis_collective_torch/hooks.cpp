// Has LibTorch's autograd call Ruby. A hook is known here only by its number, so no Ruby object is held outside the heap.
#include <ATen/Context.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <mutex>
#include <rice/rice.hpp>
#include <rice/stl.hpp>

namespace {

using at::Tensor;
using torch::autograd::variable_list;

Rice::Module hooks() { return Rice::define_module_under(Rice::define_module_under(Rice::define_module("Ignis"), "Collective"), "TorchHooks"); }

template <class... Arguments>
Rice::Object call_ruby(const char* method, Arguments... arguments) {
  TORCH_CHECK(ruby_native_thread_p(), "A backward with collectives in it must be started by Torch::Tensor#backward");
  Rice::Object result = hooks().call(method, arguments...);
  TORCH_CHECK(!result.is_nil(), "A collective has failed during backward");
  return result;
}

// The numbers of the steps whose graphs have gone. A graph may end in any thread, or during a garbage collection.
std::mutex released_lock;
std::vector<int64_t> released;

// A step of a graph whose backward is written in Ruby.
struct RubyStep : torch::autograd::Node {
  const int64_t number;

  RubyStep(const Tensor& input, int64_t number) : Node(torch::autograd::collect_next_edges(input)), number(number) {}

  ~RubyStep() override {
    const std::lock_guard lock(released_lock);
    released.push_back(number);
  }

  std::string name() const override { return "CollectiveBackward"; }

  // The other ranks wait for this one even if it has no gradient.
  variable_list apply(variable_list&& gradients) override {
    TORCH_CHECK(!at::GradMode::is_enabled(), "A collective has no second derivative, so it cannot take create_graph: true");
    const Tensor gradient = gradients[0].defined() ? gradients[0] : input_metadata(0).zeros_like();
    return {Rice::detail::From_Ruby<Tensor>().convert(call_ruby("run_step", number, gradient).value())};
  }
};

void attach(Tensor& input, Tensor& output, int64_t number) {
  torch::autograd::set_history(output, std::shared_ptr<RubyStep>(new RubyStep(input, number), torch::autograd::deleteNode));
}

Rice::Array take_released() {
  std::vector<int64_t> numbers;
  {
    const std::lock_guard lock(released_lock);
    numbers.swap(released);
  }
  return Rice::Array(numbers.begin(), numbers.end());
}

// A parameter holds the step that accumulates its gradient only weakly, so this keeps that step and its hook.
struct Watch {
  std::shared_ptr<torch::autograd::Node> accumulator;

  Watch(Tensor& parameter, int64_t number) : accumulator(torch::autograd::impl::grad_accumulator(parameter)) {
    TORCH_CHECK(accumulator, "Only a leaf that requires a gradient can be watched");
    accumulator->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>([number](const variable_list& outputs, const variable_list&) {
      call_ruby("run_watch", number);
      return outputs;
    }));
  }

  // A parameter gets a new step when its memory or its dtype is replaced.
  bool is_on(Tensor& parameter) const { return accumulator == torch::autograd::impl::try_get_grad_accumulator(parameter); }
};

// Without threads of its own, autograd runs a GPU's steps in the calling thread, which has Ruby's lock. Returns the last setting.
bool use_threads(bool is_on) {
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const bool was_on = state.get_multithreading_enabled();
  state.set_multithreading_enabled(is_on);
  return was_on;
}

// Whether the tensor is all of a storage that LibTorch has allocated.
bool owns_storage(const Tensor& tensor) {
  return tensor.is_contiguous() && tensor.storage().resizable() && tensor.storage().nbytes() == tensor.nbytes();
}

bool swap_memory(Tensor& one, Tensor& other) {
  const c10::Storage &first = one.storage(), &second = other.storage();
  const bool are_alike = one.dtype() == other.dtype() && one.numel() == other.numel() && one.device() == other.device();
  if (!are_alike || !owns_storage(one) || !owns_storage(other) || first.allocator() != second.allocator()) return false;
  at::DataPtr memory = first.set_data_ptr(at::DataPtr());
  first.set_data_ptr_noswap(second.set_data_ptr(std::move(memory)));
  torch::autograd::impl::bump_version(one);
  torch::autograd::impl::bump_version(other);
  return true;
}

at::Generator generator_of(const std::string& device) { return at::globalContext().defaultGenerator(at::Device(device)); }

}  // namespace

extern "C" void Init_ignis_collective_torch() {
  Rice::Module native = Rice::define_module_under(hooks(), "Native");
  Rice::define_class_under<Watch>(native, "Watch").define_constructor(Rice::Constructor<Watch, Tensor&, int64_t>()).define_method("on?", &Watch::is_on);
  native.define_singleton_function("attach", &attach)
      .define_singleton_function("take_released", &take_released)
      .define_singleton_function("use_threads", &use_threads)
      .define_singleton_function("swap_memory", &swap_memory)
      .define_singleton_function("version", [](Tensor& tensor) { return tensor._version(); })
      .define_singleton_function("generator_state", [](std::string device) { return generator_of(device).get_state(); })
      .define_singleton_function("set_generator_state", [](std::string device, Tensor& state) { generator_of(device).set_state(state); });
}
