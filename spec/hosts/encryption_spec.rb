# frozen_string_literal: true

RSpec.describe "Encryption between hosts", :hosts do
  it "raises in all processes if they disagree on it, also on one host" do
    [[0, 1, 1], [0, 0, 0]].each do |hosts|
      crew = crew_of(3) { { "IGNIS_HOST_ID" => hosts[_1].to_s, "IGNIS_ENCRYPT" => ("off" if _1 == 2) } }
      expect(crew.try("comm")).to all(have_raised("MismatchError", /IGNIS_ENCRYPT .* auto for rank 0 and off for rank 2/))
    end
  end

  it "refuses a value that it does not know", :bad_input do
    expect { communicator(1, env: { "IGNIS_ENCRYPT" => "yes" }) }.to raise_error(ArgumentError, /auto, all or off/)
  end

  { nil => Crew::ENCRYPTED, "all" => :all, "off" => :nothing }.each do |value, encrypted|
    it "gets random calls right with IGNIS_ENCRYPT=#{value}, and explains it" do
      expect(crew_on([0, 1, 1, 2], env: { "IGNIS_ENCRYPT" => value }).run(<<~RUBY)).to all(eq(encrypted))
        25.times { Trial.new(comm, _1, largest: 300_000).run }
        comm.explain(:all_reduce, bytes: 8).dig(:ucx, :encrypted)
      RUBY
    end
  end

  context "with a wiretap between two network namespaces", :slow do
    let(:network) { Namespaces.new(2) }
    let(:tap) { crew_of(1, prefixes: [network.hub_prefix]) }

    before do
      skip "QEMU lacks the options of packet sockets" if Qemu.active?
      skip "an RDMA device would bypass the links" if SoftRoce.present?
      skip "needs ip, and the privilege to make network namespaces" unless Namespaces.available?
      [0, 1].each { network.cut(_1) }
      tap.run("require #{File.join(ROOT, "spec/rank/wiretap").inspect}; @tap = Wiretap.new; nil")
    end

    after { network.close if Namespaces.available? }

    def tapped_crew(encrypt = nil)
      env = { "MASTER_ADDR" => network.address(0), "IGNIS_TOKEN" => "MARK's secret", "UCX_TLS" => "^ib", "IGNIS_ENCRYPT" => encrypt }
      crew_of(2, env:, prefixes: [0, 1].map { network.prefix(_1) })
    end

    # For each way in which bytes can cross, whether the tap has seen them.
    def leaks(encrypt)
      crew = tapped_crew(encrypt)
      calls = { start: "ENV['IGNIS_HOST_ID'] = 'MARK' * 4; comm.barrier", inline: "comm.broadcast!('MARK' * 16)",
                plan: "comm.broadcast!('MARK' * 99_000)", object: "comm.broadcast_object('MARK' * 900)",
                refusal: "outcome { comm.all_reduce(+'four', op: rank.zero? ? 'MARK' * 4 : :sum) }",
                short_message: "comm.exchange('MARK' * 16, into: '-' * 64, to: 1 - rank, from: 1 - rank)",
                long_message: "comm.exchange('MARK' * 99_000, into: '-' * 396_000, to: 1 - rank, from: 1 - rank)" }
      calls.transform_values do |code|
        crew.run("#{code}; comm.barrier")
        tap.run("@tap.payloads.map(&:join).any? { _1.include?('MARKMARK') }.tap { @tap.payloads.each(&:clear) }").first
      end
    end

    it "shows nothing of a marked tensor, message, object or error" do
      expect(leaks(nil).values).to all(be(false))
    end

    it "shows all but the start and the control messages with IGNIS_ENCRYPT=off" do
      expect(leaks("off").reject { |_, is_seen| is_seen }.keys).to eq(%i[start refusal])
    end

    it "never sends the same tensor as the same bytes, in one communicator or the next" do
      crew = tapped_crew
      crew.run("2.times { comm.destroy!; comm.initialize!; 2.times { comm.broadcast!('MARK' * 250, algorithm: :tree) }; comm.barrier }")
      tiles = tap.run("@tap.payloads.first.select { _1.size > 1000 && !_1.start_with?('IGNS') }.map { _1[-500, 64] }").first
      expect([tiles.size, tiles.uniq.size]).to eq([4, 4])
    end

    # Rank 1 gets 1,000 bytes of rank 0's, once soundly and once not. Returns what it raises, and what its tensor holds then.
    def tampered(call, attack, encrypt = nil)
      crew = tapped_crew(encrypt)
      crew.run("@step = ->(text) { tensor = @tensor = (rank.zero? ? text : '-') * 1000; #{call} }; @step.call('a'); comm.barrier")
      tap.run("@tap.#{attack}")
      crew.run("[outcome { @step.call('b'); comm.barrier }, @tensor.squeeze]")
    end

    { "an agreement" => "comm.broadcast!(tensor)", "a plan" => "comm.broadcast!(tensor, algorithm: :tree)",
      "a message" => "rank.zero? ? comm.send(tensor, dest_rank: 1) : comm.recv(tensor, src_rank: 0)" }.each do |carrier, call|
      { "changed" => "flip_last_bit { _1.size > 1000 }", "replayed" => "replay(1024)" }.each do |how, attack|
        it "raises for a tensor that has been #{how} in #{carrier}, and writes none of it" do
          refusal = have_raised("TransportError", /to rank 1 from rank 0 has been changed, replayed or forged/)
          expect(tampered(call, attack)).to match([[refusal, "b"], [refusal, "-"]])
        end
      end

      it "would take a changed tensor in #{carrier} with IGNIS_ENCRYPT=off" do
        expect(tampered(call, "flip_last_bit { _1.size > 1000 }", "off").last).to eq([nil, "bc"])
      end
    end

    it "raises for a change in a long message" do
      call = "tensor *= 20; rank.zero? ? comm.send(tensor, dest_rank: 1) : comm.recv(@tensor = tensor, src_rank: 0)"
      attack = "change_one { |payload| payload.dup.tap { _1.setbyte(900, _1.getbyte(900) ^ 1) } if payload.size > 1000 }"
      expect(tampered(call, attack).last).to match([have_raised("TransportError", /has been changed/), "-"])
    end

    it "raises for a change in a control message" do
      crew = tapped_crew.tap { _1.run("comm.barrier") }
      tap.run("@tap.flip_last_bit { _1.start_with?('IGNS') && _1.size > 100 }")
      # Two processes have two control connections, so the refusal may also arrive soundly.
      expect(crew.try(<<~RUBY)).to all(have_raised("TransportError", /has been changed/))
        begin
          comm.all_reduce(+"four", dtype: :int32, op: rank.zero? ? "x" * 100 : :sum)
        rescue ArgumentError, C::MismatchError
          loop { comm.barrier }
        end
      RUBY
    end
  end
end
