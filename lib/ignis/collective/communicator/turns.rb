# frozen_string_literal: true

module Ignis
  module Collective
    class Communicator
      # Long work of some processes, such as a download, for which the others wait.
      module Turns
        # How many of the communicator's processes on this machine come before this one.
        def local_rank = @engine.neighbours.index(rank)

        # Each machine's first process runs the block, and then the others do. They wait for as long as it lives, and
        # raise MismatchError if its block has raised. Returns the block's value.
        def root_first(&block)
          gather_strings do
            raise ArgumentError, "root_first needs a block" unless block

            ["root_first", ""]
          end
          return await_all("root_first", MismatchError, &block) if local_rank.zero?

          await_all("root_first", MismatchError) { nil }
          block.call
        end

        private

        def local_world_size = @engine.neighbours.size

        # Runs the block, and waits without a timeout until every process has run its own. If one has raised, the others
        # raise +error_class+. The processes must just have met in a call that has a timeout.
        def await_all(subject, error_class)
          yield
        rescue Exception => e # rubocop:disable Lint/RescueException
          raise
        ensure
          e ? share_own_fault(subject, e) : check_faults(subject, error_class)
        end

        def share_own_fault(subject, error)
          return @engine.give_up unless error.is_a?(StandardError)

          gather_faults(subject, "#{reason_for(error)}\n")
        rescue Error
          nil # The block's own error is the one that says what went wrong.
        end

        def check_faults(subject, error_class)
          fault, process = gather_faults(subject, "").each_with_index.find { |text, _| !text.empty? }
          return unless fault

          raise error_class, "#{subject} has failed on rank #{ranks_by_process[process].first}: " \
                             "#{fault.force_encoding(Encoding::UTF_8).chop}"
        end

        def gather_faults(subject, fault)
          barrier(timeout: Float::INFINITY) if world_size > 1
          gather_strings { [subject, fault] }
        end
      end
      private_constant :Turns
    end
  end
end
