# frozen_string_literal: true

module Ignis
  module Collective
    class DistributedBuffer
      # The steps that make a DistributedBuffer. After each, the processes tell each other how it went, so that
      # one's failure is raised in all.
      class Assembly
        METHODS = %i[rank local_device single_host? all_gather].freeze
        # How an error of another process is raised here. Any other kind is a refusal.
        RELAYED = { "D" => DeviceError, "T" => TransportError }.freeze

        # +holders+ are the processes that have a shard.
        attr_reader :shard_size, :holders

        def initialize(env)
          missing = METHODS.reject { |name| env.respond_to?(name) }
          raise ArgumentError, "env must be like a DistributedEnv, but #{env.class} lacks #{missing}" if missing.any?

          @env = env
          @shard_size = 0
          @holders = []
        end

        # A Buffer over all the shards, or nil in a process that has no GPU to address them with. The block
        # may refuse the call.
        def build(bytes, location)
          divide(bytes, together { yield || proposal(bytes, location) }.map(&:split))
          shard = memory = nil
          tickets = together { (shard = new_shard(location))&.ticket || "" }.values_at(*holders)
          together { "".tap { memory = assemble(tickets, location) } }
          memory
        ensure
          shard&.withdraw
        end

        private

        def gpu = @env.local_device.then { |id| id unless id.is_a?(Integer) && id.negative? }

        # The size, the location, and the granularity of this process's shard or 0 for none.
        def proposal(bytes, location)
          unless bytes.is_a?(Integer) && bytes.between?(1, 2**60)
            raise ArgumentError, "The size must be a number of bytes from 1 to 2**60, got #{bytes.inspect}"
          end
          unless %i[gpu host].include?(location)
            raise ArgumentError, "location must be :gpu or :host, got #{location.inspect}"
          end

          granule = device_for(location)&.then { |device| Native::Shard.granularity(device, fabric(location)) }
          "#{bytes} #{location} #{granule || 0}"
        end

        # Between nodes, shards are shared through fabric handles, and only GPUs can make or address those.
        def fabric(location) = (location unless @env.single_host?)

        def device_for(location)
          return any_gpu || :cpu if fabric(location) && location == :host

          location == :host ? :cpu : gpu
        end

        # A process with no GPU of its own uses the first that it can see. It has not asked for one, so it does
        # without if the driver fails.
        def any_gpu
          gpu || (0 if Native.gpu_count.positive?)
        rescue DeviceError
          nil
        end

        def divide(bytes, proposals)
          check_agreement(proposals.map { |size, location| "#{size} bytes on :#{location}" })
          granules = proposals.map { |proposal| proposal.last.to_i }
          @holders = granules.each_index.select { |rank| granules[rank].positive? }
          lack_gpus if holders.empty?

          granule = (granules - [0]).inject(:lcm)
          @shard_size = Rational(bytes, holders.size * granule).ceil * granule
        end

        def lack_gpus
          raise ArgumentError, "No process has a GPU as its local_device. Use location: :host." if @env.single_host?

          raise TransportError, "A DistributedBuffer across nodes needs fabric handles and IMEX, and so GPUs. " \
                                "No process has one as its local_device."
        end

        def check_agreement(wishes)
          mine = wishes[@env.rank]
          other = wishes.index { |wish| wish != mine } or return
          raise MismatchError, "Rank #{@env.rank} asked for a DistributedBuffer of #{mine}, " \
                               "but rank #{other} for one of #{wishes[other]}"
        end

        def new_shard(location)
          device = device_for(location) or return
          Native::Shard.new(device, fabric(location), shard_size, shard_size * holders.size)
        end

        def assemble(tickets, location)
          device = location == :host ? device_for(location) : any_gpu
          Native::Shard.assemble(tickets, shard_size, device, any_gpu) if device
        end

        # The String that the block returns in each process.
        def together
          begin
            message = "+".b + yield.b
          rescue StandardError => e
            message = "#{RELAYED.key(e.class) || "!"}#{e.message}".b
          end
          messages = @env.all_gather(message).map(&:b)
          raise e if e

          messages.each_with_index.map { |theirs, rank| content_of(theirs, rank) }
        end

        def content_of(message, rank)
          content = message.byteslice(1..).to_s
          return content if message.start_with?("+")

          reason = content.force_encoding(Encoding::UTF_8).scrub
          raise RELAYED.fetch(message[0], MismatchError),
                "Rank #{rank} could not make its part of the DistributedBuffer: #{reason}"
        end
      end
      private_constant :Assembly
    end
  end
end
