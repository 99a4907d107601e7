# frozen_string_literal: true

class Soak
  # Each kind of fault, and what the processes must make of it.
  module Faults
    private

    def kill
      @crew.start(trials(100_000), on: @living)
      sleep_a_little
      killed_at = @crew.signal("KILL", victim = anyone)
      delays << (expect_loss([victim]) - killed_at)
      raise "a survivor took #{delays.last} s to raise" if delays.last > LIMIT

      shrink_without([victim])
    end

    # The process goes on, but its call is lost, and so all shrink.
    def interrupt
      interruption = "Thread.new(Thread.current) { |main| sleep #{@random.rand(0.08)}; main.raise Interrupt } if rank == #{victim = anyone}"
      errors = @crew.run("[outcome { #{interruption}; #{trials(100_000)} }].tap { @comm = comm.shrink }", on: @living).flatten
      expected = @living.map { _1 == victim ? ["Interrupt", nil] : ["PeerLostError", ranks_of([victim])] }
      raise "after an interrupt of #{victim}, they raised #{errors}" unless errors.map { [_1.name, _1.ranks] } == expected
    end

    # No one may notice what the block does.
    def unnoticed
      @crew.start("#{trials(10)}; nil", on: @living)
      sleep_a_little(0.02)
      yield
      expect_no_error(@living)
    end

    def pause
      victim = anyone
      unnoticed { [@crew.signal("STOP", victim), sleep_a_little(0.4), @crew.signal("CONT", victim)] }
    end

    def short_cut
      host = @hosts[anyone]
      unnoticed { [@network.cut(host), sleep_a_little(0.3), @network.mend(host)] }
    end

    # The side without a quorum must be refused, and is then killed.
    def long_cut
      host = @hosts[anyone]
      minority = @living.partition { @hosts[_1] == host }.min_by { |side| [side.size, side.include?(@living.first) ? 1 : 0] }
      @crew.start(trials(100_000), on: @living)
      sleep_a_little
      cut_at = @network.cut(host)
      delay = expect_loss(minority) - cut_at
      raise "a cut took #{delay} s to be raised" if delay > LINK_TIMEOUT + LIMIT

      @crew.outcomes(of: minority)
      @crew.start("comm.shrink", on: minority)
      shrink_without(minority)
      rival = @crew.outcomes(of: minority).find { !_1.message.include?("no quorum") }
      raise "the minority ended with #{rival}" if rival

      minority.each { @crew.signal("KILL", _1) }
      @network.mend(host)
    end

    # It comes on any host, knows the address of each, and waits while the others make calls.
    def start_newcomer
      @hosts << (@network ? @random.rand(HOSTS) : 0)
      masters = (Array.new(HOSTS) { "#{@network.address(_1)}:#{@crew.port}" } if @network)
      @crew.add(prefix: @network&.prefix(@hosts.last)).tap do |newcomer|
        @crew.start("join_job(#{@each}, master: #{masters.inspect}); nil", on: [newcomer])
        @crew.run("#{trials(2) unless @living.one?}; await_newcomers", on: @living)
      end
    end

    def join
      newcomer = start_newcomer
      @crew.run("size = comm.size; grow_by while comm.size == size", on: @living)
      @living += [newcomer]
      expect_no_error([newcomer])
    end

    def failed_join
      newcomer = start_newcomer
      @crew.start("@comm = comm.grow(timeout: 0.5); comm.world_size", on: @living)
      sleep_a_little(0.03)
      @crew.signal(%w[KILL STOP].sample(random: @random), newcomer)
      sizes = @crew.outcomes(of: @living).uniq
      @crew.signal("KILL", newcomer)
      raise "the job has grown to #{sizes}" unless [[@living.size], [@living.size + 1]].include?(sizes)

      shrink_without([]) if sizes.first > @living.size
      @crew.run("sleep 0.02 until comm.waiting.zero?", on: @living)
    end
  end
end
