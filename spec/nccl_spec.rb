# frozen_string_literal: true

# Each scenario is a function in spec/nccl, and checks its results itself.
RSpec.describe "libnccl.so.2", :slow do
  # Returns what the processes have written to stderr.
  def play(scenario, ranks: 4, gpus: mode.gpus, survivors: 0...ranks)
    skip "needs a C compiler" unless NcclProgram.can_build?
    out, err, status = NcclProgram.run(scenario, ranks:, gpus:, per_host: mode.per_host, env: mode.env)
    expect([out.lines.sort, status.success?]).to eq([survivors.map { "rank #{_1} is done\n" }, true]), [out, err].join
    err
  end

  it "names each function that it lacks, and refuses bad handles, with no GPU" do
    expect(play(:without_a_gpu, ranks: 1)).to eq("")
  end

  it "exports the symbols of NCCL 2.28, also for profilers, and no others" do
    skip "needs nm" unless system("nm", "--version", out: File::NULL)
    names = %w[
      AllGather AllReduce AlltoAll Bcast Broadcast CommAbort CommCount CommCuDevice CommDeregister CommDestroy CommFinalize CommGetAsyncError
      CommInitAll CommInitRank CommInitRankConfig CommInitRankScalable CommQueryProperties CommRegister CommRevoke CommShrink CommSplit
      CommUserRank CommWindowDeregister CommWindowRegister DevCommCreate DevCommDestroy Gather GetErrorString GetLastError GetUniqueId GetVersion
      GinBarrierCreateRequirement GroupEnd GroupSimulateEnd GroupStart LLA2ACalcSlots LLA2ACreateRequirement LsaBarrierCreateRequirement MemAlloc
      MemFree Recv RedOpCreatePreMulSum RedOpDestroy Reduce ReduceScatter ResetDebugInit ResetDebugInitInternal Scatter Send TeamLsa TeamRail
      TeamRankToLsa TeamRankToWorld TeamWorld
    ]
    exported, = Open3.capture2("nm", "--dynamic", "--defined-only", "--format=just-symbols", NcclProgram.library)
    expect(exported.split).to match_array(%w[nccl pnccl].product(names).map(&:join))
  end

  [Helpers::A_GPU_EACH, Helpers::MODES[2], Helpers::HOST_MODES[2]].each do |mode|
    context "with #{mode.name}", mode.metadata do
      {
        every_collective: "runs every collective in and out of place, and on tensors that overlap",
        every_op: "has NCCL's arithmetic for every dtype and op",
        sends_and_receives: "sends and receives",
        calls_return_at_once: "returns from calls before its peers have made them",
        groups: "runs groups of several communicators and streams",
        calls_keep_their_order_across_streams: "keeps a communicator's calls in order across streams",
        graphs: "captures graphs, and replays them among other calls",
        split_and_shrink: "splits and shrinks",
        bad_arguments: "refuses bad arguments, and goes on",
        a_rank_is_claimed_twice: "refuses a rank that is claimed twice",
        meetings_fail: "says why a start, a split or a shrink fails",
        a_rank_leaves_before_a_split: "does not wait in a split for a rank that has left"
      }.each { |scenario, title| it(title) { expect(play(scenario)).to eq("") } }

      { sizes_differ: "sizes", one_size_is_zero: "an empty call", dtypes_differ: "dtypes that are folded alike" }.each do |scenario, what|
        it "names a mismatch of #{what}, also to a program that does not ask" do
          told = play(scenario).scan(/^ignis-collective: rank (\d) has calls whose results are invalid: Rank \d asked/).flatten
          expect(told).to include("0", "2", "3")
        end
      end

      %w[destroy abort].each do |ending|
        it "says that a replay after #{ending} is invalid" do
          expect(play("a_replay_after_#{ending}")).to include("rank 0 has calls whose results are invalid")
        end
      end

      it "ends a call whose peer is late" do
        expect(play(:a_rank_is_late)).to match(/Timed out after 3 s: ranks? \[?1\]? never arrived/)
      end

      it "lets the stream go on after an abort from another thread" do
        expect(play(:abort_frees_the_stream)).not_to include("rank 0 has calls")
      end

      it "names a rank that is killed, and shrinks", :kills do
        expect(play(:a_rank_is_killed, survivors: [0, 1, 3]).scan("Lost rank 2").size).to eq(3)
      end

      next if mode.per_host

      it "runs every collective on three ranks" do
        expect(play(:every_collective, ranks: 3)).to eq("")
      end

      it "adds floats in the order of the ranks at every size" do
        expect(play(:same_bits_at_every_size)).to eq("")
      end

      it "names a mismatch of a send and its receive" do
        expect(play(:messages_differ, ranks: 2)).to include("rank 1 has calls whose results are invalid")
      end
    end
  end

  %i[every_collective every_op sends_and_receives graphs].each do |scenario|
    it "passes #{scenario} as the only rank", gpus: 1 do
      expect(play(scenario, ranks: 1, gpus: 1)).to eq("")
    end
  end

  it "takes the calls of several ranks from one thread", gpus: 4 do
    expect(play(:ranks_of_one_thread, ranks: 1, gpus: 4)).to eq("")
  end
end
