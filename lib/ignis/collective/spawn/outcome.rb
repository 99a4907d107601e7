# frozen_string_literal: true

module Ignis
  module Collective
    class Spawn
      # What a rank's block has returned or raised, on its way from the child to the parent.
      class Outcome
        # Extends an error that is raised again in the parent.
        module FromRank
          attr_accessor :rank
        end

        class << self
          # Runs the block in the child, and returns what the parent is to read.
          def of
            Marshal.dump([Clock.now, dump_value(yield)])
          rescue SystemExit => e
            of { raise Error, "The block of spawn has called exit with status #{e.status}", e.backtrace }
          rescue Exception => e # rubocop:disable Lint/RescueException
            class_names = e.class.ancestors.grep(Class).filter_map(&:name)
            Marshal.dump([Clock.now, dump_error(e), class_names, e.message, e.backtrace])
          end

          # +status+ is the child's, if known.
          def read(bytes, rank, status)
            new(rank, *Marshal.load(bytes)) # rubocop:disable Security/MarshalLoad
          rescue ArgumentError, EOFError
            cause = status&.success? ? "Leave the block by next, not by return or break" : status || "status unknown"
            new(rank, 0.0, nil, [Error.name], "The process has ended without a result: #{cause}")
          end

          private

          def dump_value(value)
            Marshal.dump(value)
          rescue TypeError => e
            raise TypeError, "The block of spawn must return what Marshal can dump, such as a tensor's to_a, or " \
                             "nil: #{e.message}"
          end

          def dump_error(error)
            Marshal.dump(error)
          rescue StandardError
            nil
          end
        end

        attr_reader :time

        # An error has the names of its class and of that one's ancestors, and may have no +dump+.
        def initialize(rank, time, dump, class_names = nil, *message_and_backtrace)
          @rank = rank
          @time = time
          @dump = dump
          @class_names = class_names
          @message, @backtrace = message_and_backtrace
        end

        def value = Marshal.load(@dump) # rubocop:disable Security/MarshalLoad
        def failed? = !@class_names.nil?

        # Whether another rank's failure may have caused this one.
        def consequence? = failed? && @class_names.include?(CommunicatorError.name)

        def error
          original.exception("#{@message} (on rank #{@rank})").extend(FromRank).tap do |error|
            error.rank = @rank
            error.set_backtrace(@backtrace)
          end
        end

        private

        # Without a dump, or if only the child has defined its class, an error is made anew.
        def original
          value
        rescue StandardError
          Object.const_get(@class_names.find { |name| !name.start_with?("#") && Object.const_defined?(name) }).allocate
        end
      end
    end
  end
end
