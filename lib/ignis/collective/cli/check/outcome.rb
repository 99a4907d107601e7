# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      class Check
        # What the processes of one arrangement have found.
        class Outcome
          # Of the failures, so many are shown on the screen. The report has all.
          SHOWN = 5
          KEPT_LINES = 40

          # +facts+ are what the first process has said of the machine or the links. +output+ has the first lines that
          # were printed besides.
          attr_reader :name, :cases, :processes, :facts, :output

          def initialize(name, cases, processes)
            @name = name
            @cases = cases
            @processes = processes
            @facts = {}
            @output = []
            # For each process, its wrong elements in each case so far.
            @wrong = Array.new(processes) { [] }
            @causes = []
            @start = Clock.now
          end

          def add(process, event)
            @wrong[process] << event[:wrong] if event.key?(:wrong)
            @facts.update(event[:facts]) if event.key?(:facts) && process.zero?
            stop("process #{process} raised #{event[:error]}") if event.key?(:error)
          end

          def hear(process, line) = (@output << "[#{process}] #{line[0, 300]}" if @output.size < KEPT_LINES)

          # Notes why the remaining cases cannot be run.
          def stop(cause) = @causes << cause
          def stopped? = @causes.any?

          def finish
            stop("its processes have ended early") if finished < cases.size && !stopped?
            @seconds = Clock.now - @start
          end

          # How many cases all processes have got through.
          def finished = @wrong.map(&:size).min
          def passed? = failures.empty?

          # A line for each.
          def failures
            [*facts[:failed_tests]&.map { |sentence| "the self-test: #{sentence}" }, *wrong_cases,
             *@causes.map { |cause| "#{place_of_stop}: #{cause}" }]
          end

          def headline
            links = facts[:transports]&.then { |names| " over #{names.join(" and ")}" }
            right = finished - wrong_cases.size
            counts = " (#{right} of #{cases.size} cases right, #{@seconds.round(1)} s)" if cases.any?
            "#{passed? ? "ok    " : "FAILED"} #{name}#{links}#{counts}"
          end

          def summary
            more = "and #{failures.size - SHOWN} more" if failures.size > SHOWN
            [headline, *[*failures.first(SHOWN), *more].map { |line| "       #{line}" }].join("\n")
          end

          private

          def wrong_cases
            cases.first(finished).each_with_index.filter_map do |checked, number|
              counts = @wrong.each_with_index.filter_map do |own, process|
                "#{own[number]} in process #{process}" if own[number].positive?
              end
              "#{checked}: wrong elements, #{counts.join(", ")}" if counts.any?
            end
          end

          def place_of_stop
            return "in looking at them" if cases.empty?
            return "at the start" if facts.empty?

            cases[finished]&.to_s || "at the end"
          end
        end
      end
    end
  end
end
