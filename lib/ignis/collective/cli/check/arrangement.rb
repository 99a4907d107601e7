# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      class Check
        # Where the ranks of one communicator are, which decides its links. +devices+ has a GPU's id or "cpu" for each
        # rank. The processes stand in for that many +nodes+. With +every_dtype+, all arithmetic is checked too.
        Arrangement = Struct.new(:name, :devices, :processes, :nodes, :variables, :every_dtype, keyword_init: true) do
          def self.of(name, devices, processes: 1, nodes: 1, variables: {}, every_dtype: false)
            new(name:, devices:, processes:, nodes:, variables:, every_dtype:)
          end

          def self.on_host(has_ucx)
            [of("4 host ranks in one process", ["cpu"] * 4, every_dtype: true),
             of("3 host processes", ["cpu"] * 3, processes: 3),
             (on_nodes(["cpu"] * 4, "host") if has_ucx)].compact
          end

          # +models+ has the name of each GPU.
          def self.on_gpus(models, has_ucx)
            return [] if models.empty?

            ids = models.each_index.to_a
            [*ids.uniq { |id| models[id] }.flat_map { |id| sharing(id) },
             *(models.one? ? isolated : between_gpus(ids)),
             (on_nodes(models.one? ? [0, 0] : ids, "GPU") if has_ucx)].compact
          end

          def self.sharing(id)
            [of("3 ranks on GPU #{id} in one process", [id] * 3, every_dtype: true),
             of("2 processes on GPU #{id}", [id] * 2, processes: 2)]
          end

          # With one GPU, these take the flags and the staging that several would.
          def self.isolated
            %w[streams contexts].map do |how|
              of("2 ranks on GPU 0, isolated by #{how}", [0, 0], variables: { "IGNIS_ISOLATE" => how })
            end
          end

          def self.between_gpus(ids)
            variables = { "IGNIS_P2P" => "off" }
            [of("#{ids.size} GPUs in one process", ids),
             of("#{ids.size} GPUs with a process each", ids, processes: ids.size, every_dtype: true),
             of("#{ids.size} GPUs in one process, without peer access", ids, variables:),
             of("#{ids.size} GPUs with a process each, without peer access", ids, processes: ids.size, variables:)]
          end

          def self.on_nodes(devices, kind)
            of("#{devices.size} #{kind} processes as two nodes", devices, processes: devices.size, nodes: 2)
          end

          def gpus? = devices.first != "cpu"
          def several_gpus? = devices.uniq.size > 1
          def node_of(process) = process * nodes / processes

          # One process's keywords for Communicator.new.
          def ranks(process)
            own = devices.each_slice(devices.size / processes).to_a.fetch(process)
            { **(gpus? ? { gpu_ids: own } : { host_ranks: own.size }), rank: process, world_size: processes }
          end
        end
      end
    end
  end
end
