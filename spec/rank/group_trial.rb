# frozen_string_literal: true

require_relative "trial"

# A group of random calls, made twice. Many of them are alike, so that they share a job.
class GroupTrial
  # A Trial whose call has its outputs, and is checked after the group.
  class Member < Trial
    CALLS = (Trial::CALLS - %i[all_gather all_to_all]).freeze

    def initialize(comm, seed, stream, kind_seed, **options)
      super(comm, seed, **options)
      kind = Random.new(kind_seed)
      @call, @dtype, @op, @root = [CALLS, FORMATS.keys, %i[sum max], [*everyone]].map { _1.sample(random: kind) }
      @algorithm = :auto
      @stream = stream
    end

    public :make_round, :check, :free

    private

    def make(name, *arguments, **options) = @comm.public_send(name, *arguments, **options, stream: @stream)
    def gives_outputs? = true
  end

  def initialize(comm, seed, **options)
    @comm = comm
    random = Random.new(seed)
    @stream = C::Stream.new(device: comm.device) if Random.new(seed + comm.rank).rand(3).zero?
    @members = Array.new(random.rand(1..7)) { Member.new(comm, (seed * 8) + _1, @stream, (seed * 3) + random.rand(3), **options) }
  end

  def run
    Array.new(2) do |round|
      outcomes = @comm.group { @members.map { _1.make_round(round) } }
      @stream&.synchronize
      @members.zip(outcomes) { |member, outcome| member.check(*outcome) }.then { outcomes }
    end
    @members.each(&:free)
    @stream&.destroy!
  end
end
