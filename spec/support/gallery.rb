# frozen_string_literal: true

Dir[File.expand_path("../../examples/plans/*.rb", __dir__)].each { |file| require file }

# Right plans for every collective, which together use all of the DSL.
module Gallery
  COLLECTIVES = %i[all_reduce broadcast reduce all_gather reduce_scatter all_to_all].freeze
  OWN = { all_reduce: %i[pipelined grouped two_shot], broadcast: %i[relayed], reduce: %i[chained], all_gather: %i[pushed packed],
          reduce_scatter: %i[pulled], all_to_all: %i[swapped] }.freeze

  class << self
    # For two ranks or more.
    def plans(collective, size)
      (@plans ||= {})[[collective, size]] ||= OWN.fetch(collective).map { public_send(_1, size) } +
                                              (collective == :all_reduce ? examples(size) : [C::Plan.builtin(collective, :ring, ranks: size)])
    end

    def examples(size)
      [Plans.ring(size), Plans.all_pairs(size), Plans.all_pairs_packets(size), (Plans.two_level(size, 2) if size.even?),
       (Plans.halving_doubling(size) if size.digits(2).sum == 1)].compact
    end

    # Yields each rank with its channels to all others, and every rank's scratch.
    def mesh(collective, size, scratch: 1, **options)
      C::Plan.define(collective, ranks: size, **options) do |program|
        spaces = program.ranks.map { _1.scratch(scratch) }
        program.ranks.each { |me| yield me, (program.ranks - [me]).map { me.channel(_1) }, spaces, program }
      end
    end

    def meet(links) = Plans.meet(links)

    # One thread block sends while another sums, and only the scratch is shared.
    def pipelined(size)
      mesh(:all_reduce, size, scratch: size, chunks: 1, double_scratch: true, name: "pipelined") do |me, links, spaces, program|
        sent = me.semaphore(0)
        program.pipeline(unit: 2048) do
          links.each { _1.put(spaces[_1.peer.id][me.id], me.input) }.each { _1.signal(data_sync: :before) }
          sent.release
          sent.acquire(tb: 1)
          links.each { _1.wait(tb: 1) }
          me.reduce(me.input, links.map { spaces[me.id][_1.peer.id] }, tb: 1)
        end
      end
    end

    def grouped(size)
      mesh(:all_reduce, size, chunks: 3 * size, instances: 2, name: "grouped") do |me, links|
        mine = (3 * me.id)...(3 * (me.id + 1))
        meet(links)
        me.barrier([0, 1])
        links.each { _1.reduce(me.input[mine], [_1.peer.input[mine]], tb_group: [0, 1]) }
        links.each { _1.put(_1.peer.input[mine], me.input[mine], tb_group: [0, 1]) }
        me.barrier([0, 1])
        meet(links)
      end
    end

    def two_shot(size)
      mesh(:all_reduce, size, scratch: 2 * size, name: "two shots") do |me, links, spaces|
        own = spaces[me.id]
        links.each { _1.put_packets(spaces[_1.peer.id][me.id], me.input[_1.peer.id], tb: _1.peer.id) }
        me.reduce(me.input[me.id], links.map { own[_1.peer.id] }, packet: true, tb: me.id)
        links.each { _1.put_packets(spaces[_1.peer.id][size + me.id], me.input[me.id], tb: me.id) }
        links.each { me.unpack_packets(me.output[_1.peer.id], own[size + _1.peer.id], tb: _1.peer.id) }
      end
    end

    # Nothing ever goes back towards the root.
    def relayed(size)
      mesh(:broadcast, size, scratch: 2, chunks: 2, name: "relayed") do |me, links, spaces|
        me.id.zero? ? me.copy_packets(spaces[0], me.input) : me.unpack_packets(me.output, spaces[me.id])
        links[me.id]&.read_put_packets(spaces[me.id + 1], spaces[me.id], tb: 1)
      end
    end

    def chained(size)
      mesh(:reduce, size, root: size - 1, name: "chained") do |me, links, spaces|
        sum = links[me.id] ? spaces[me.id] : me.output
        before = links[me.id - 1] if me.id.positive?
        before&.wait
        before ? before.reduce(me.input, [spaces[me.id - 1]], into: sum) : me.copy(sum, me.input)
        before&.signal
        meet([*links[me.id]])
      end
    end

    def pushed(size)
      mesh(:all_gather, size, chunks: 2, name: "pushed") do |me, links|
        meet(links)
        me.copy(me.output[2 * me.id, 2], me.input)
        links.each { _1.put(_1.peer.output[2 * me.id, 2], me.output[2 * me.id, 2]) }
        meet(links)
      end
    end

    def packed(size)
      mesh(:all_gather, size, scratch: size, name: "packed") do |me, links, spaces|
        links.each { _1.put_packets(spaces[_1.peer.id][me.id], me.input) }
        me.copy(me.output[me.id], me.input)
        links.each { me.unpack_packets(me.output[_1.peer.id], spaces[me.id][_1.peer.id]) }
      end
    end

    # It writes its output before it has read the input that may be the same memory.
    def pulled(size)
      mesh(:reduce_scatter, size, name: "pulled") do |me, links|
        first, *rest = meet(links)
        first.get(me.output, first.peer.input[me.id])
        rest.each { _1.reduce(me.output, _1.peer.input[me.id]) }
        me.reduce(me.output, me.input[me.id])
        meet(links)
      end
    end

    # A thread block for each peer, all joined by one semaphore. One chunk waits in another's output.
    def swapped(size)
      mesh(:all_to_all, size, name: "swapped") do |me, links|
        done = me.semaphore
        first, *rest = meet(links)
        first.get(me.output[me.id], first.peer.input[me.id])
        me.copy(me.output[first.peer.id], me.output[me.id])
        me.copy(me.output[me.id], me.input[me.id])
        rest.each.with_index(1) { |link, block| fetch(link, block, done) }.each { done.acquire }
        meet(links)
      end
    end

    def fetch(link, block, done)
      link.rank.barrier([0, block])
      link.get(link.rank.output[link.peer.id], link.peer.input[link.rank.id], tb: block)
      done.release(tb: block)
    end
  end
end
