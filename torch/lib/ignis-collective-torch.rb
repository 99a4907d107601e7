# frozen_string_literal: true

require "torch"
require "ignis_collective_torch"

module Ignis
  module Collective
    # What ignis-collective needs of LibTorch's autograd and Torch.rb lacks. That gem loads this one by itself.
    module TorchHooks
      # Keeps a +backward+ in its Ruby thread, where it can call Ruby.
      module InCallingThread
        def backward(...)
          had_threads = Native.use_threads(false)
          super
        rescue ::Torch::Error, RuntimeError => e
          raise TorchHooks.take_error || e, cause: nil
        ensure
          Native.use_threads(had_threads) unless had_threads.nil?
        end
      end

      # Calls its block whenever a parameter's gradient has been accumulated, for as long as it is kept.
      Watch = Struct.new(:native, :callback)

      ERROR = :ignis_collective_torch_error
      @numbers = 0
      @watches = ObjectSpace::WeakMap.new
      @steps = {}

      class << self
        # Returns the +earlier+ Watch of the parameter instead, if that still works.
        def watch(parameter, earlier, &callback)
          return earlier if earlier&.native&.on?(parameter)

          number = next_number
          @watches[number] = Watch.new(Native::Watch.new(parameter, number), callback)
        end

        # Makes +output+ a function of +input+. The block turns the gradient of the one into that of the other.
        def attach(input, output, &backward)
          Native.take_released.each { |number| @steps.delete(number) }
          @steps[number = next_number] = backward
          Native.attach(input, output, number)
          output
        end

        # How often the tensor, or a view of it, has been written.
        def version(tensor) = Native.version(tensor)

        # Exchanges two tensors' memory, for all their views. Returns false unless they are alike, and whole storages.
        def swap_memory(one, other) = Native.swap_memory(one, other)

        # The state of the default generator of a device such as "cpu", as a tensor.
        def generator_state(device) = Native.generator_state(device)
        def restore_generator(device, state) = Native.set_generator_state(device, state)

        # What a block has raised during this thread's +backward+.
        def take_error = Thread.current[ERROR].tap { Thread.current[ERROR] = nil }

        private

        def next_number
          ::Torch::Tensor.prepend(InCallingThread) if @numbers.zero?
          @numbers += 1
        end

        def run_watch(number) = keeping_error { @watches[number]&.callback&.call || true }
        def run_step(number, gradient) = keeping_error { @steps.fetch(number).call(gradient) }

        # LibTorch would pass on only an error's message. It ends the +backward+ on nil.
        def keeping_error
          yield
        rescue Exception => e # rubocop:disable Lint/RescueException
          Thread.current[ERROR] = e
          nil
        end
      end
    end
    private_constant :TorchHooks
  end
end
