# frozen_string_literal: true

module Ignis
  module Collective
    class Replicas
      # Notices when the ranks' parameters are no longer the same. It compares checksums in the first step, after any
      # change to the ranks or the model, and in every 100th step. Only if those differ does it compare the values.
      class DriftCheck
        INTERVAL = 100
        # How far an element may be from the root's, relative to its own size plus the tensor's mean size. Unlike
        # processors may round every step differently, so this allows for that many roundings. Narrow floats are
        # computed in float32, and rarely round apart.
        TOLERANCES = { float64: 32 * (2.0**-52), complex128: 32 * (2.0**-52), float32: 32 * (2.0**-23),
                       complex64: 32 * (2.0**-23), float16: 2.0**-10, bfloat16: 2.0**-7 }.freeze
        HEADING = "The ranks' parameters have drifted apart, as when one rank loads weights or skips an optimizer " \
                  "step. sync_parameters makes them equal again, but use hand_over if a rank has rejoined, since it " \
                  "has missed steps. check: false allows this"

        def initialize(replicas, subject = "sync_gradients", heading = HEADING)
          @subject = subject
          @heading = heading
          @replicas = replicas
          @steps_left = 0
          @changes = nil
        end

        def due? = @steps_left <= 0 || @changes != @replicas.changes

        # Counts a step. +checksums+ are the ranks', and empty for those that found no check due.
        def run(checksums)
          @steps_left -= 1
          return if checksums.all?(&:empty?)

          @steps_left = 0
          checksums.any?(&:empty?) ? compare : compare(checksums)
          @steps_left = INTERVAL - 1
          @changes = @replicas.changes
        end

        # Raises in every process if the ranks' parameters differ by more than rounding.
        def compare(checksums = gather_checksums) = (reconcile if checksums.uniq.size > 1)

        private

        def gather_checksums
          @replicas.gather_lines do
            [@subject, @replicas.local.map { |replica| Checksum.of(replica.parameters.values) }]
          end
        end

        # Raises in every process, or removes what rounding has left, so that it cannot add up over a long run.
        def reconcile
          parameters = @replicas.guarded { @replicas.local.map(&:parameters) }
          names = parameters.first.keys
          own = names.map { |name| close_to_root(parameters.map { |named| named[name] }) }
          by_name = @replicas.gather_values(@subject) { own.transpose }.transpose
          Differences.complain(@heading, names.zip(by_name).filter_map { |name, close| complaint(name, close) })
          @replicas.broadcast(@subject, @replicas.root, &:parameters)
        end

        # +tensors+ has one parameter of each local rank. Says for each whether it is close to the root's.
        def close_to_root(tensors)
          copies = @replicas.guarded { tensors.map { |tensor| tensor.data.new_empty(tensor.shape).copy!(tensor.data) } }
          @replicas.communicator.broadcast!(copies, root: @replicas.root)
          @replicas.guarded { tensors.zip(copies).map { |tensor, copy| close?(tensor.data, copy).tap { copy.set! } } }
        end

        def close?(own, roots)
          return true if ::Torch.equal(own, roots)
          return false unless (tolerance = TOLERANCES[own.dtype])

          sizes = roots.abs.nan_to_num!(0.0, 0.0, 0.0)
          mean = sizes.mean(dtype: :float64).item
          sizes.set!
          ::Torch.allclose(own, roots, rtol: tolerance, atol: tolerance * mean, equal_nan: true)
        end

        # +close+ has a bool for each rank.
        def complaint(name, close)
          ranks = close.each_index.reject { |rank| close[rank] }
          "#{name} differs from rank #{@replicas.root}'s #{Differences.on_ranks(ranks)}" if ranks.any?
        end
      end
    end
  end
end
