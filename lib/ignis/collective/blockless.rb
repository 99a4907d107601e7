# frozen_string_literal: true

module Ignis
  module Collective
    # Has the public methods that take no block refuse one. Ruby would ignore it, and the program would end as if its
    # block had run.
    module Blockless
      TAKE_BLOCKS = %i[open from_env capture define group send on_change on_failure on_recovery on_pre_heal
                       on_post_heal spawn root_first join no_sync].freeze
      # Wrapping these would cost them time, so they check for themselves.
      CHECK_THEMSELVES = %i[all_reduce all_reduce_async all_reduce_many reduce reduce_scatter broadcast broadcast!
                            all_gather all_to_all gather scatter recv exchange send_recv barrier].freeze

      class << self
        def refuse(name) = raise(ArgumentError, "#{name} takes no block, so that one would never run")

        # Covers a module or class, and the public ones within it. One that is yet to be autoloaded covers itself.
        def cover(owner)
          wrap(owner.singleton_class, "#{owner}.")
          wrap(owner, "#{owner}#") if owner.is_a?(Class)
          loaded = owner.constants(false).reject { |name| owner.autoload?(name) }
          inner = loaded.map { |name| owner.const_get(name) }.grep(Module)
          inner.each { |one| cover(one) if one.name.start_with?("#{owner}::") && !(one <= Exception || one <= Struct) }
        end

        private

        def wrap(owner, prefix)
          methods = blockless_methods(owner)
          return if methods.empty?

          source = methods.map { |method| wrapper(method, prefix) }.join("\n")
          owner.prepend(Module.new.tap { |wrappers| wrappers.module_eval(source, __FILE__, __LINE__) })
        end

        # Readers are left alone, as in Ruby's own classes.
        def blockless_methods(owner)
          skipped = owner == Communicator ? TAKE_BLOCKS + CHECK_THEMSELVES : TAKE_BLOCKS
          own = [owner, *(owner.ancestors.take_while { |ancestor| ancestor != Object } if owner == Communicator)].uniq
          names = own.flat_map { |one| one.public_instance_methods(false).grep(/\A[a-z\d_]+[!?]?\z/) } - skipped
          names << :initialize if blockless_constructor?(owner)
          names.map { |name| owner.instance_method(name) }.reject { |method| reader?(method) }
        end

        def blockless_constructor?(owner)
          owner.private_method_defined?(:initialize, false) && owner.respond_to?(:new) && owner != ShardedOptimizer
        end

        def reader?(method)
          method.arity.zero? && RubyVM::InstructionSequence.of(method).nil? && !method.name.match?(/!\z|\Afree\z/)
        end

        def wrapper(method, prefix)
          name = method.name == :initialize ? "#{prefix.chop}.new" : "#{prefix}#{method.name}"
          parameters = method.parameters.empty? ? "" : "..."
          "def #{method.name}(#{parameters}) = block_given? ? Blockless.refuse(#{name.inspect}) : super"
        end
      end
    end
    private_constant :Blockless
  end
end
