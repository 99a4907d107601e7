# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Bench
        # One collective's tensors, its call, and what they must hold afterwards. Sizes mean what they do in
        # nccl-tests: where data is split among the ranks, +bytes+ is the whole and +count+ one share.
        class Workload
          SPLIT = %i[all_gather reduce_scatter all_to_all gather scatter].freeze

          # +floor_bytes+ is the size of a copy that reads and writes as much as the collective must.
          attr_reader :count, :bytes, :floor_bytes, :bus_factor

          # +patterns+ is a Hash that the workloads of one case share.
          def initialize(comm, job, options, call_options, patterns)
            @patterns = patterns
            @comm = comm
            @job = job
            @options = call_options
            @ranks = comm.size
            @element = Native::ELEMENT_SIZES.fetch(job.dtype)
            @reducing = job.op == :mulsum ? { op: :sum, scale: Pattern::SCALE } : { op: job.op }
            @lead = elements_in(options[:offset]) + options[:unalign]
            @foreign = options[:foreign]
            @owned = []
            @inputs = []
            @outputs = []
            @results = []
            size_up(SPLIT.include?(job.collective) ? @ranks : 1)
            @call = __send__(job.collective)
          end

          def call = @call.call
          def repeat(calls) = calls.times(&@call)

          # Writes the inputs again, and spoils the outputs.
          def reset
            @inputs.each { |buffer, pattern| pattern.write(buffer) }
            @outputs.each { |buffer| buffer.fill(0) }
          end

          # After a #reset and one #call.
          def count_wrong = @expected.call.sum { |buffer, pattern| pattern.count_wrong(buffer) }

          def free = (@owned + @results).each(&:free)

          private

          def elements_in(offset)
            return offset / @element if (offset % @element).zero?

            raise ArgumentError, "--offset #{offset} is not a whole number of #{@job.dtype} elements"
          end

          def size_up(shares)
            @count = @job.sizes&.sum || (@job.bytes / @element / shares)
            @bytes = count * shares * @element
          end

          # +traffic+ is the reads and writes, in multiples of +bytes+.
          def expect(traffic, bus_factor, &expected)
            @floor_bytes = bytes * traffic / 2
            @bus_factor = bus_factor
            @expected = expected
          end

          def others = (@ranks - 1).fdiv(@ranks)
          def each_rank(&) = Array.new(@ranks, &)
          def each_local(&) = @comm.local_ranks.map(&)

          def allocate(rank, size)
            device = @comm.devices[@comm.local_ranks.index(rank) || 0]
            options = { dtype: @job.dtype, device: }
            @owned << (@foreign ? Foreign.new(@lead + size, **options) : Buffer.empty(@lead + size, **options))
            whole = @foreign ? @owned.last.buffer : @owned.last
            @lead.zero? ? whole : whole.slice(@lead, size)
          end

          def pattern(rank, index = 0)
            @patterns[[rank, index]] ||= Pattern.input(@job.dtype, @job.op, rank, @ranks, index)
          end

          def reduction(index = 0) = Pattern.reduction(each_rank { |rank| pattern(rank, index) }, @job.dtype, @job.op)

          def input(rank, size = count, index = 0)
            allocate(rank, size).tap { |buffer| @inputs << [buffer, pattern(rank, index)] }
          end

          def output(rank, size = count) = allocate(rank, size).tap { |buffer| @outputs << buffer }

          # For calls that make their results: the last ones go back to the pool first.
          def replace_results
            @results.each(&:free)
            @results = yield || []
          end

          def all_reduce
            views = each_local { |rank| input(rank) }
            expect(2 * @ranks, 2 * others) { views.product([reduction]) }
            tensors = @foreign && @lead.zero? && @job.dtype == :float32 ? @owned.map(&:tensor) : views
            # Splatting the options would allocate in every call.
            op, scale = @reducing.values_at(:op, :scale)
            algorithm, stream = @options.values_at(:algorithm, :stream)
            comm = @comm
            return proc { comm.all_reduce(tensors) } if [@job.op, algorithm, stream] == [:sum, :auto, nil]
            return proc { comm.all_reduce(tensors, op:, scale:, algorithm:, stream:) } if scale

            proc { comm.all_reduce(tensors, op:, algorithm:, stream:) }
          end

          def all_reduce_many
            lists = each_local { |rank| @job.sizes.map.with_index { |size, index| input(rank, size, index) } }
            expect(2 * @ranks, 2 * others) do
              lists.transpose.each_with_index.flat_map { |tensors, index| tensors.product([reduction(index)]) }
            end
            proc { @comm.all_reduce_many(lists, **@reducing, **@options) }
          end

          def broadcast
            tensors = each_local { |rank| input(rank) }
            expect(@ranks, 1) { tensors.product([pattern(@job.root)]) }
            proc { @comm.broadcast!(tensors, root: @job.root, **@options) }
          end

          def reduce
            tensors = each_local { |rank| input(rank) }
            expect(@ranks + 1, 1) { tensors.zip(each_local { |rank| rank == @job.root ? reduction : pattern(rank) }) }
            proc { @comm.reduce(tensors, root: @job.root, **@reducing, **@options) }
          end

          def all_gather
            tensors = each_local { |rank| input(rank) }
            into = each_local { |rank| output(rank, count * @ranks) }
            expect(@ranks + 1, others) do
              into.flat_map { |whole| each_rank { |rank| [whole.slice(rank * count, count), pattern(rank)] } }
            end
            proc { @comm.all_gather(tensors, into:, **@options) }
          end

          def reduce_scatter
            tensors = each_local { |rank| input(rank, count * @ranks) }
            into = each_local { |rank| output(rank) }
            expect(@ranks + 1, others) { into.zip(each_local { |rank| reduction.from(rank * count) }) }
            proc { @comm.reduce_scatter(tensors, into:, **@reducing, **@options) }
          end

          def all_to_all
            sent = each_local { |src| each_rank { |dst| input(src, count, dst) } }
            received = each_local { |dst| each_rank { output(dst) } }
            patterns = each_local { |dst| each_rank { |src| pattern(src, dst) } }
            expect(2 * @ranks, others) { received.flatten.zip(patterns.flatten) }
            proc { @comm.all_to_all(sent, received, **@options) }
          end

          def gather
            tensors = each_local { |rank| input(rank) }
            expect(2, others) { @results.zip(each_rank { |rank| pattern(rank) }) }
            proc { replace_results { @comm.gather(tensors, root: @job.root, **@options) } }
          end

          def scatter
            parts = each_rank { |rank| input(@job.root, count, rank) } if @comm.local_ranks.include?(@job.root)
            expect(2, others) { @results.zip(each_local { |rank| pattern(@job.root, rank) }) }
            proc { replace_results { @comm.scatter(parts, root: @job.root, **@options) } }
          end

          # Each rank sends to the next.
          def send_recv
            tensors = each_local { |rank| input(rank) }
            into = each_local { |rank| output(rank) }
            to, from = [1, -1].map { |step| each_local { |rank| (rank + step) % @ranks } }
            expect(2 * @ranks, 1) { into.zip(from.map { |rank| pattern(rank) }) }
            proc { @comm.exchange(tensors, to:, into:, from:, **@options) }
          end
        end
      end
    end
  end
end
