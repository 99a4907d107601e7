# frozen_string_literal: true

require "json"

module Ignis
  module Collective
    module CLI
      class Check
        # What each process of a check does. It prints what it finds, a line of JSON at a time, so no result has to
        # cross the links that are in doubt.
        module Worker
          # Sets those lines apart from what libraries print.
          MARK = "ignis-check:"
          MAIN = "require 'ignis/collective/cli'; Ignis::Collective::CLI.const_get(:Check)::Worker.run(ARGV.first)"

          class << self
            def run(json)
              task = JSON.parse(json, symbolize_names: true)
              task[:task] == "describe" ? describe : check(Arrangement.new(**task[:arrangement]), task)
            rescue StandardError => e
              tell(error: "#{e.class.name.delete_prefix("Ignis::Collective::")}: #{e.message.scrub}")
            end

            private

            def tell(**event) = $stdout.write("#{MARK}#{JSON.generate(event)}\n")

            def describe
              tell(facts: { has_ucx: Info::Transports.ucx? })
              tell(facts: gpus)
              tell(facts: { text: Info.text })
            end

            def gpus
              { gpus: Collective.gpu_count.zero? ? [] : DeviceManager.new.devices.values.map(&:name) }
            rescue DeviceError => e
              { driver_error: e.message }
            end

            def check(arrangement, task)
              process = ENV.fetch("RANK").to_i
              ENV["IGNIS_HOST_ID"] = arrangement.node_of(process).to_s
              comm = Communicator.open(**arrangement.ranks(process), timeout: task[:timeout])
              before = routes(comm)
              tell(facts: before)
              stream = Stream.new(device: comm.device) if arrangement.gpus?
              Cases.list(arrangement, task[:most_bytes]).each_with_index do |checked, number|
                tell(wrong: Workload.new(comm, checked, number, stream).check)
              end
              tell(facts: lost_switch(before, routes(comm))) if arrangement.several_gpus?
              comm.destroy!
            end

            # The routes after the calls. A switch that was advertised before them, and is not used now, has failed.
            def lost_switch(before, after)
              advertised, found = [before, after].map { |facts| facts[:routes][:multicast][:no_multicast] }
              after[:failed_tests] += ["multicast is not used, because #{found}"] if found && !advertised
              after
            end

            # How each algorithm would run, and which links have failed the self-test.
            def routes(comm)
              all = ALGORITHMS.to_h { [_1, comm.explain(:all_reduce, bytes: Cases::SIZES.last, algorithm: _1)] }
              { failed_tests: all[:auto].fetch(:failed_tests, []), transports: all[:direct][:transports],
                routes: all.transform_values { |route| route.except(:predicted_us, :failed_tests) } }
            end
          end
        end
      end
    end
  end
end
