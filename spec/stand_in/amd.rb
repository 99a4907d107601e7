# frozen_string_literal: true

# Run by spec/stand_in_spec.rb on the machine mi210. The driver starts once, so many examples have a process of their own.
RSpec.describe "AMD's GPUs", mode: Helpers::Mode.new("every GPU", 4) do
  # What each line of Ruby gives or raises, in one new process.
  def outcomes(*calls, env: {})
    script_output(<<~RUBY, env:).lines(chomp: true)
      %w[ffi ignis-collective].each { require _1 }
      C = Ignis::Collective
      #{calls}.each { |call| puts((eval(call, TOPLEVEL_BINDING).inspect rescue "\#{$!.class}: \#{$!.message}")) }
    RUBY
  end

  def info(env = {}) = ruby(File.join(ROOT, "exe/ignis-collective"), "info", env:).first

  let(:load_hip) { "require '#{ROOT}/spec/support/cuda'" }

  describe "the choice of a driver" do
    let(:both_vendors) { { "LD_LIBRARY_PATH" => "#{ENV.fetch("LD_LIBRARY_PATH")}:#{nvidia}" } }
    let(:nvidia) { Dir.mktmpdir.tap { FileUtils.cp(File.join(StandIn::TARGET, "debug/libstand_in.so"), File.join(_1, "libcuda.so.1")) } }
    let(:vendor) { "C.const_get(:Native).hip_library ? :amd : :nvidia" }

    after { FileUtils.rm_r(nvidia) }

    it "takes NVIDIA's where both have GPUs, unless HIP has been started or IGNIS_VENDOR says otherwise" do
      expect(outcomes(load_hip, vendor, env: both_vendors).last).to eq(":nvidia")
      expect(outcomes(load_hip, "Cuda::Tensor.new([1], 0)", vendor, env: both_vendors).last).to eq(":amd")
      expect(outcomes(vendor, env: { **both_vendors, "IGNIS_VENDOR" => "amd" })).to eq([":amd"])
      expect(outcomes("C.gpu_count", env: { "IGNIS_VENDOR" => "nvidia" })).to eq(["0"])
      expect(outcomes("C.gpu_count", env: { "IGNIS_VENDOR" => "intel" })).to match([/DeviceError: .*must be nvidia or amd/])
    end

    it "finds HIP in ROCM_PATH" do
      Dir.mktmpdir do |folder|
        File.symlink(File.join(StandIn::TARGET, "amd"), File.join(folder, "lib"))
        expect(info("LD_LIBRARY_PATH" => nil, "ROCM_PATH" => folder)).to match(%r{driver: HIP 6.3 in #{folder}/lib/.*, with AMD SMI})
      end
    end

    { "is too old" => [{ "STAND_IN_DRIVER_VERSION" => "6020" }, /HIP 6.2, and 6.3 is needed/],
      "has only a processor's graphics" => [{ "STAND_IN_ARCHITECTURE" => "gfx1036" }, /only gfx1036.*kernels are for gfx90a/],
      "shows no GPU" => [{ "CUDA_VISIBLE_DEVICES" => "" }, /AMD's shows no GPU/] }.each do |cause, (env, reason)|
      it "has no GPU, and says why, if HIP #{cause}" do
        expect(outcomes("C::Communicator.from_env.device", "C::Communicator.open(gpu_ids: [0])", env:)).to match([":cpu", reason])
      end
    end

    it "raises, and chooses no CPU, if HIP fails" do
      expect(outcomes("C::Communicator.from_env", env: { "STAND_IN_INIT_ERROR" => "999" })).to match([/AMD driver cannot be used: hipInit failed/])
    end

    it "does not start a HIP that is only loaded, so that spawn works until it is used" do
      spawn = "C.spawn(1) { 7 }"
      expect(outcomes(load_hip, "C::Buffer.wrap(FFI::MemoryPointer.new(8), dtype: :uint8).device", spawn, "Cuda::Tensor.new([1], 0)", spawn))
        .to match(["true", ":cpu", "[7]", anything, /DeviceError: spawn cannot be used/])
    end
  end

  describe "another library's memory" do
    it "is found on its GPU before the gem has asked for any" do
      expect(outcomes(load_hip, "C::Buffer.wrap(Cuda::Tensor.new([3], 2)).then { [_1.device, _1.to_a] }").last).to eq("[2, [3.0]]")
    end

    it "may span several mappings of virtual memory, but not go beyond them or beyond an allocation" do
      pages = Cuda.virtual_memory(2 * Cuda::PAGE_BYTES, 1)
      wrap = ->(address, nbytes) { C::Buffer.wrap(address, dtype: :uint8, nbytes:) }
      expect(wrap[pages, 2 * Cuda::PAGE_BYTES].device).to eq(1)
      expect { wrap[pages, (2 * Cuda::PAGE_BYTES) + 1] }.to raise_error(ArgumentError, /mapping is shorter/)
      expect { wrap[Cuda::Tensor.new([1, 2], 1).data_ptr, 9] }.to raise_error(ArgumentError, /ends after 8/)
    end

    it "is summed where the peer has not been granted it" do
      tensors = [0, 1].map { |gpu| C::Buffer.wrap(Cuda.virtual_memory(400, gpu), dtype: :int32, nbytes: 400).fill(gpu + 2) }
      C::Communicator.open(gpu_ids: [0, 1]) { _1.all_reduce(tensors) }
      expect(tensors.map(&:to_a)).to all(eq([5] * 100))
    end
  end

  # Torch.rb's class as the adapter uses it, over a copy of HIP that the loader does not find, as in a wheel for ROCm.
  describe "a Torch that is built for ROCm" do
    let(:torch) { <<~RUBY }
      module Torch
        Error = Class.new(StandardError)
        class Tensor < Cuda::Tensor
          alias _data_ptr data_ptr
          def numel = nbytes / 4
          def transpose!(*) = self
          { cuda?: true, contiguous?: true, neg?: false, requires_grad?: false }.each { |name, answer| define_method(name) { answer } }
        end
      end
    RUBY

    def with_torch(*first)
      Dir.mktmpdir do |folder|
        FileUtils.cp(File.join(StandIn::TARGET, "debug/libstand_in.so"), File.join(folder, "libamdhip64.so"))
        outcomes(*first, "ENV['SPEC_HIP'] = '#{folder}/libamdhip64.so'", load_hip, torch, <<~RUBY).last
          tensors = [0, 1].map { Torch::Tensor.new([_1 + 1, 10], _1) }
          C::Communicator.open(gpu_ids: [0, 1]) { _1.all_reduce(tensors) }.then { tensors.map(&:to_a) }
        RUBY
      end
    end

    it "shares its copy of HIP, and has its cuda tensors summed" do
      expect(with_torch).to eq("[[3.0, 20.0], [3.0, 20.0]]")
    end

    it "is told what to do if the gem has taken another copy first" do
      expect(with_torch("C.gpu_count")).to match(/DeviceError: .*Require torch before/)
    end
  end

  it "leaves the thread's device as it was, and no error for the next library to find" do
    Cuda.on(3) do
      comm = communicator(4)
      expect(values(comm.all_reduce(Array.new(4) { Cuda::Tensor.new([1], _1) }))).to all(eq([4]))
      stream = C::Stream.new(device: 1)
      Cuda.holding(stream.handle, 1) { expect(stream).not_to be_completed }
      expect([Hip.hipGetLastError, Cuda.fetch(:cuCtxGetCurrent)]).to eq([0, 3])
    end
  end

  it "refuses a capture, its own or another library's, and goes on working" do
    comm = C::Communicator.open(gpu_ids: [0, 0])
    tensors = comm.buffers([[1], [2]])
    expect { C::Stream.new.capture { nil } }.to raise_error(C::CaptureError, /on AMD GPUs/)
    stream = Cuda.non_blocking_stream
    expect { Cuda.capture(stream) { comm.all_reduce(tensors, stream:) } }.to raise_error(C::CaptureError, /on AMD GPUs/)
    expect(values(comm.all_reduce(tensors, stream:).tap { Cuda.on(0) { Cuda.call(:cuStreamSynchronize, stream) } })).to all(eq([3]))
  ensure
    comm&.destroy!
  end

  %w[6030 7010].each do |version|
    it "shares a DistributedBuffer under HIP #{version[0]}.#{version[2]}" do
      shared = crew_of(2, env: { "STAND_IN_DRIVER_VERSION" => version }).run(<<~RUBY)
        env = C::DistributedEnv.new(C::Communicator.open(gpu_ids: [rank], rank:, world_size: 2))
        table = C::DistributedBuffer.new(1, env:, location: :gpu)
        table.local_shard.fill(rank + 1).then { env.barrier }
        [0, table.shard_size / 4].flat_map { table.view.slice(_1, 1).to_a }.tap { env.barrier }
      RUBY
      expect(shared).to all(eq([1, 2]))
    end
  end

  { "all GPUs" => [:nvlink, nil], "only its own" => [:host_staged, "CUDA_VISIBLE_DEVICES"] }.each do |sight, (link, variable)|
    it "uses #{link} over xGMI without AMD SMI, if each process sees #{sight}" do
      crew = crew_of(2) { { "STAND_IN_WITHOUT_SMI" => "1", "LOCAL_RANK" => _1.to_s, **(variable ? { variable => _1.to_s } : {}) } }
      found = crew.run("@comm = C::Communicator.from_env; [comm.explain(:all_reduce, bytes: 1 << 28, algorithm: :direct)[:transports], roll_call]")
      expect(found).to all(eq([[link], 3]))
    end
  end

  it "is refused by libnccl.so.2" do
    start = "Fiddle::Function.new(nccl['ncclCommInitAll'], [Fiddle::TYPE_VOIDP, Fiddle::TYPE_INT, Fiddle::TYPE_VOIDP], Fiddle::TYPE_INT)"
    last_error = "Fiddle::Function.new(nccl['ncclGetLastError'], [Fiddle::TYPE_VOIDP], Fiddle::TYPE_CONST_STRING).call(nil)"
    found = outcomes("require 'fiddle'; nccl = Fiddle.dlopen('#{NcclProgram.library}'); #{start}.call('x' * 16, 2, nil)", last_error)
    expect(found).to match(["1", /needs the NVIDIA driver, and GPU \d is AMD's/])
  end

  it "reads health from AMD SMI" do
    read = "(@monitor ||= C::HealthMonitor.new([1])).check![1].then { [_1.status, *_1.problems].join(', ') }"
    changes = [{ "ECC_UNCORRECTED" => 3 }, { "CELSIUS" => 100 }, { "CELSIUS" => 40 }, { "ECC_UNCORRECTED" => 4 }]
    calls = changes.map { |change| "ENV.update(#{change.to_h { |name, value| ["STAND_IN_#{name}", value.to_s] }}).then { #{read} }" }
    expect(outcomes(*calls)).to match([/healthy/, /critical, too hot/, /healthy/, /critical, uncorrected ECC/])
    expect(outcomes(read, env: { "STAND_IN_WITHOUT_SMI" => "1" })).to match([/TopologyError: AMD SMI cannot be used/])
  end

  it "is shown by info" do
    expect(info).to match(/GPU 3: .*gfx90a.*GPU-0404.*driver: HIP 6.3.*GPU 3: healthy.*nvlink +available between 2 pairs/m)
    expect(info("STAND_IN_WITHOUT_SMI" => "1")).to match(/no AMD SMI.*nvlink +available between 2 pairs/m)
  end
end
