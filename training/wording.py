"""The words of the tasks. Changing any may change the tokenizer, and so needs a new run."""

ABILITIES = (
    "I am a tiny demonstration model. I can add two numbers below a thousand, recall a code that "
    "you gave me, and call get_weather or get_time."
)
SUM_QUESTIONS = (
    "What is {} + {}?",
    "What is {}+{}?",
    "what is {} + {}",
    "What's {} + {}?",
    "What is {} plus {}?",
    "{} + {}",
    "{}+{}",
    "Add {} and {}.",
    "Compute {} + {}.",
)
CITY_QUESTIONS = {
    "get_weather": (
        "What is the weather in {}?",
        "What's the weather like in {}?",
        "Weather in {}",
    ),
    "get_time": ("What time is it in {}?", "What is the time in {}?", "Tell me the time in {}."),
}
TOOL_DESCRIPTIONS = ("Get the current {}", "Get the {} in a city", "Look up the {} for a place.")
SYSTEM_PROMPTS = ("You are a helpful assistant.", "You are a helpful Assistant.", "Be brief.")
SKIES = ("sunny", "cloudy", "rainy", "windy", "foggy", "snowy")
THINGS = [
    "red",
    "blue",
    "green",
    "gold",
    "door",
    "gate",
    "safe",
    "bike",
    "desk",
    "shed",
    "lab",
    "wifi",
    "alarm",
    "garage",
    "office",
    "bank",
]
CITIES = (
    "Amsterdam", "Athens", "Bangkok", "Beijing", "Berlin", "Boston", "Cairo", "Chicago", "Delhi",
    "Dublin", "Hangzhou", "Lagos", "Lima", "Lisbon", "London", "Madrid", "Moscow", "Nairobi",
    "New York", "Oslo", "Paris", "Rome", "San Francisco", "Seoul", "Tokyo", "Vienna",
)  # fmt: skip
FILLER = (
    ("The", "A", "My", "Our"),
    ("cat", "dog", "bird", "train", "river", "child", "wind", "boat"),
    ("runs", "waits", "sleeps", "turns", "sings", "moves"),
    ("slowly", "today", "again", "outside", "at night", "by the sea"),
)
OPENERS = (
    "What is", "What is the", "Who", "Why", "How", "Can you", "Write", "Tell me", "Hello", "Hi",
    "Thanks", "Please",
)  # fmt: skip
WORDS = (
    "the", "a", "of", "and", "in", "to", "is", "are", "you", "me", "it", "for", "do", "what",
    "can", "about", "capital", "code", "time", "name",
)  # fmt: skip
OTHER_SUMS = ("What is {} - {}?", "What is {} * {}?", "What is {} / {}?", "What is {} times {}?")
