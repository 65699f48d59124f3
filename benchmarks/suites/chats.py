"""Chat prompts of the usual kinds, for the suite `speculation`. A language model wrote them."""

CHATS = [
    "What is the difference between a virus and a bacterium, and why do antibiotics work on only one of them?",
    "Write a Python function that returns the n most common words in a text file, and explain how it works.",
    "I have a job interview on Friday for a junior accountant role. How should I prepare?",
    "Write a short email to my landlord to say that the kitchen tap has been leaking for a week.",
    "A train travels 180 km in 2 hours and then 120 km in 1.5 hours. What is its average speed? Show your steps.",
    "Tell me a short story about a lighthouse keeper who finds a message in a bottle.",
    "Plan a two-day trip to Rome for someone who likes history and food.",
    "How do I make pancakes from scratch?",
    "Should I learn the piano or the guitar first? Give me the arguments for each.",
]
