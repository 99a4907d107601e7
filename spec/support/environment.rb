# frozen_string_literal: true

# For the specs and for the processes of a Crew.
module Environment
  module_function

  # Runs the block with these variables. A nil unsets one.
  def with_env(variables)
    before = variables.to_h { |name, _| [name, ENV.fetch(name, nil)] }
    ENV.update(variables)
    yield
  ensure
    ENV.update(before)
  end
end
