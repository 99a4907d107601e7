# frozen_string_literal: true

require_relative "optimizer_state/schedulers"

module Ignis
  module Collective
    # Reads and sets what a Torch.rb optimizer or a ShardedOptimizer has learnt, by the names of the parameters.
    # Torch.rb's own +state_dict+ raises.
    class OptimizerState
      # A parameter or a tensor of its state, or with +start+ a flat range of one from that element.
      Piece = Struct.new(:tensor, :start)

      class << self
        def check(optimizer)
          return if optimizer in ShardedOptimizer | ::Torch::Optim::Optimizer

          raise ArgumentError, "Expected a Torch::Optim::Optimizer or a ShardedOptimizer, got #{optimizer.class}"
        end

        # The plain optimizers of any of the +named+ parameters.
        def find(named)
          own = named.values.to_h { |parameter| [parameter.__id__, true] }
          ObjectSpace.each_object(::Torch::Optim::Optimizer).select do |optimizer|
            optimizer.param_groups&.any? { |group| group[:params].any? { |parameter| own[parameter.__id__] } }
          end
        end

        # A plain optimizer's own Hash of states, by tensor.
        def table_of(optimizer) = optimizer.instance_variable_get(:@state)

        # The states that it has for the Pieces, by their names.
        def states_of(optimizer, pieces)
          table = table_of(optimizer)
          pieces.transform_values { |piece| table.fetch(piece.tensor, {}) }.reject { |_, state| state.empty? }
        end

        # The settings of each group that are numbers, booleans or Arrays of those, such as +lr+.
        def options_of(optimizer)
          optimizer.param_groups.map do |group|
            group.except(:params).select { |_, value| plain?(value) }.to_h { |key, value| [key.to_s, json(value)] }
          end
        end

        def set_options(optimizer, options)
          optimizer.param_groups.zip(options) { |group, own| group.update(own.transform_keys(&:to_sym)) }
        end

        # The entries of an outline in which the shares of a sharded state differ, for all of them together.
        def union(outlines)
          { "state" => {}.merge(*outlines.map { |outline| outline["state"] }),
            "gradients" => outlines.flat_map { |outline| outline["gradients"] }.uniq }
        end

        def plain?(value) = value.is_a?(Array) ? value.all? { plain?(_1) } : (value in Numeric | true | false)

        def json(value)
          return value.map { json(_1) } if value.is_a?(Array)

          value.is_a?(Numeric) && !value.integer? ? value.to_f : value
        end
      end

      # +named+ are the model's parameters. The optimizer must have no others, unless those are to be left out.
      # +parts+ are those of one share of a ShardedOptimizer, by default the one in use.
      def initialize(optimizer, named, skips_others: false, parts: nil)
        OptimizerState.check(optimizer)
        @is_sharded = optimizer.is_a?(ShardedOptimizer)
        @skips_others = skips_others
        @named = named
        @inner, groups, pieces = @is_sharded ? parts || optimizer.__send__(:parts) : [optimizer]
        @groups = groups&.map { |group| names_of(group) } || optimizer.param_groups.map { names_of(_1[:params]) }
        @pieces = pieces || @groups.flatten.to_h { |name| [name, Piece.new(named[name], nil)] }
        @schedulers = Schedulers.new([optimizer, @inner])
      end

      def sharded? = @is_sharded
      def scheduler_kinds = @schedulers.kinds

      # What another optimizer must share with this one to take its state.
      def identity = { "class" => @inner.class.name, "groups" => @groups.map(&:sort) }

      # All but the tensors' values, as JSON. Of a sharded state it has this rank's parameters.
      def outline
        states = own_states.to_h { |name, state| [name, state.to_h { |key, value| [key.to_s, entry(name, value)] }] }
        identity.merge("options" => OptimizerState.options_of(@inner), "schedulers" => @schedulers.positions,
                       "state" => states, "gradients" => @groups.flatten.select { |name| @named[name].grad })
      end

      # This rank's Pieces, by "parameter/key".
      def tensors
        own_states.flat_map do |name, state|
          state.select { |_, value| value.is_a?(::Torch::Tensor) }
               .map { |key, tensor| ["#{name}/#{key}", Piece.new(tensor, @pieces[name].start)] }
        end.to_h
      end

      # Why this optimizer cannot take the state of that outline, if so.
      def misfit(outline)
        return "is of #{outline["class"]}, not of #{identity["class"]}" if outline["class"] != identity["class"]
        return "has other parameters or groups than this one" if outline["groups"] != identity["groups"]

        "had a scheduler, and this one has none. Make that before loading" if @schedulers.lacks?(outline["schedulers"])
      end

      def adopt_settings(outline)
        OptimizerState.set_options(@inner, outline["options"])
        @schedulers.restore(outline["schedulers"])
      end

      # Takes all of an outline. Then #tensors has the right shapes, and is to be filled.
      def adopt(outline)
        adopt_settings(outline)
        adopt_gradients(outline["gradients"])
        @pieces.each do |name, piece|
          # No rank has a share of an empty parameter, so a sharded state lacks it.
          next if piece.tensor.numel.zero? && !outline["state"].key?(name)

          old = table.delete(piece.tensor) || {}
          saved = outline["state"][name] or next
          table[piece.tensor] = saved.to_h { |key, value| [key.to_sym, revive(value, piece, old[key.to_sym])] }
        end
      end

      private

      def table = OptimizerState.table_of(@inner)
      def own_states = OptimizerState.states_of(@inner, @pieces)

      # Torch.rb's optimizers skip a parameter until its first gradient, and step it ever after, used or not.
      def adopt_gradients(names)
        @named.slice(*names).each_value do |parameter|
          parameter.grad = ::Torch.zeros_like(parameter.detach) if parameter.requires_grad? && !parameter.grad
        end
        (@groups.flatten - names).each do |name|
          [@named[name], @pieces[name]&.tensor].compact.each { |tensor| Adapters::Torch.drop_gradient(tensor) }
        end
      end

      def names_of(parameters)
        @names ||= @named.to_h { |name, parameter| [parameter.__id__, name] }
        parameters.filter_map do |parameter|
          @names.fetch(parameter.__id__) do
            next if @skips_others

            raise ArgumentError, "The optimizer has a parameter that the model lacks. Make it after model.to, and " \
                                 "from that model alone."
          end
        end
      end

      def entry(name, value)
        if value.is_a?(::Torch::Tensor)
          { "dtype" => value.dtype.to_s, "shape" => @is_sharded ? @named[name].shape : value.shape }
        elsif value.nil? || OptimizerState.plain?(value)
          OptimizerState.json(value)
        else
          raise ArgumentError, "The optimizer's state of #{name} has a #{value.class}, which is no tensor or number"
        end
      end

      def revive(value, piece, old)
        return value unless value.is_a?(Hash)

        shape = @is_sharded ? piece.tensor.shape : value["shape"]
        dtype = value["dtype"].to_sym
        return old if old.is_a?(::Torch::Tensor) && old.shape == shape && old.dtype == dtype

        Adapters::Torch.empty(shape, dtype, piece.tensor.device)
      end
    end
    private_constant :OptimizerState
  end
end
