# frozen_string_literal: true

RSpec.describe "The verifier's verdict on damaged plans", :bad_input do
  def partner?(step, rank, other, owner)
    return owner == rank && other["semaphore"] == step["semaphore"] && other["op"] != step["op"] if step["semaphore"]

    step["peer"] == owner && other.values_at("peer", "channel") == [rank, step["channel"]] && other["op"] != step["op"]
  end

  # With its partner gone too, the counts still balance.
  def drop_pair(blocks, block, index, random)
    step = block["steps"].delete_at(index)
    partners = blocks.flat_map do |other|
      other["steps"].each_index.select { partner?(step, block["rank"], other["steps"][_1], other["rank"]) }.map { [other, _1] }
    end
    partners.sample(random:)&.then { |other, at| other["steps"].delete_at(at) }
  end

  # To a chunk that some step uses in that way.
  def redirect(blocks, step, random)
    key = %w[from to packets].select { step[_1] }.sample(random:) or return
    used = blocks.flat_map { _1["steps"] }.select { _1["count"] == step["count"] }.flat_map { _1[key] || [] }
    step[key][random.rand(step[key].size)] = used.sample(random:)
  end

  def mutate(file, random)
    block = file["blocks"].reject { _1["steps"].empty? }.sample(random:)
    steps = block["steps"]
    index = random.rand(steps.size)
    case random.rand(7)
    when 0 then random.rand(2).zero? ? steps.delete_at(index) : steps.insert(index, steps[index])
    when 1, 2 then drop_pair(file["blocks"], block, index, random)
    when 3, 4 then steps.insert((index + random.rand(-2..2)).clamp(0, steps.size - 1), steps.delete_at(index))
    when 5 then redirect(file["blocks"], steps[index], random)
    else insert(steps.delete_at(index), file, block["rank"], random)
    end
  end

  # Into any thread block of the rank, or a new one.
  def insert(step, file, rank, random)
    file["blocks"] << { "rank" => rank, "tb" => 99, "steps" => [] } if file["blocks"].none? { _1.values_at("rank", "tb") == [rank, 99] }
    file["blocks"].select { _1["rank"] == rank }.sample(random:)["steps"].then { _1.insert(random.rand(_1.size + 1), step) }
  end

  def verdict(file)
    C::Plan.parse(JSON.generate(file))
  rescue C::PlanError => e
    e.message
  end

  def fault(file, random, tries) = tries.times.lazy.filter_map { Simulator.new(file, random).fault }.first

  Gallery::COLLECTIVES.flat_map { Gallery.plans(_1, 3) }.reject { _1.name == "pipelined" }.each do |plan|
    it "agrees with a simulator under random schedules, for #{plan}" do
      random = Random.new(plan.steps)
      verdicts = Array.new(40) do |round|
        file = JSON.parse(plan.to_json).tap { |copy| [round, 1 + (round % 2)].min.times { mutate(copy, random) } }
        verdict(file).tap do |outcome|
          # These break a rule of the language, which the simulator does not know.
          next if outcome.to_s.match?(/must stay unchanged|overlap|may deadlock/)

          expect(fault(file, random, outcome.is_a?(String) ? 3000 : 12)).to (outcome.is_a?(String) ? be_a(Symbol) : be_nil),
                                                                            "#{outcome}\n#{JSON.generate(file)}"
        end
      end
      expect(verdicts).to include(plan, String)
    end
  end
end
