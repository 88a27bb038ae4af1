interaction:
  - name: try_again
    class_name: examples.agents.try_again.TryAgainInteraction
    config: {feedback: "That is not right. Check your steps, and try again."}
