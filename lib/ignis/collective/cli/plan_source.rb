# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      # The plan that an argument names: a JSON file, a Ruby file whose last value is one, or a built-in algorithm.
      module PlanSource
        BUILT_IN = (ALGORITHMS - %i[auto multicast]).map(&:to_s).freeze
        LIB = File.expand_path("../../..", __dir__)

        class << self
          def built_in?(name) = BUILT_IN.include?(name)

          # A name that is no file's is left for the communicator to judge.
          def algorithm(name)
            is_file = name.match?(%r{[./]}) || (File.file?(name) && !ALGORITHMS.include?(name.to_sym))
            is_file ? read(name) : name.to_sym
          end

          def read(name, collective: :all_reduce, ranks: 4, root: 0)
            return Plan.builtin(collective, name.to_sym, ranks:, root:) if built_in?(name)

            name.end_with?(".rb") ? evaluate(name) : Plan.load(name)
          end

          private

          def evaluate(path)
            $LOAD_PATH.push(LIB).uniq!
            value = TOPLEVEL_BINDING.dup.eval(File.read(path, mode: "r:bom|utf-8"), path)
            return value if value.is_a?(Plan)

            raise PlanError, "The last value of #{path} must be a Plan, not #{value.class}"
          rescue Error
            raise
          rescue StandardError, ScriptError => e
            line = e.backtrace&.find { |frame| frame.start_with?("#{path}:") }&.slice(/\A.*?:\d+/)
            raise PlanError, "#{line || path}: #{e.message} (#{e.class})"
          end
        end
      end
    end
  end
end
