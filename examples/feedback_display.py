"""A feedback display in PsychoPy: a bar that follows the decoder, and each trial's answer.

python examples/feedback_display.py tcp://127.0.0.1:5555 CLASS
"""

import sys

from psychopy import event, visual

from realtime.feedback import Feedback

address, target = sys.argv[1:]
window = visual.Window((800, 600), units="height", color="black", checkTiming=False)
frame = visual.Rect(window, width=0.12, height=0.6, lineColor="white", fillColor=None)
bar = visual.Rect(window, width=0.11, height=0, pos=(0, -0.3), anchor="bottom", fillColor="green")
answer = visual.TextBox2(window, "", pos=(0, -0.4), letterHeight=0.05, alignment="center")

with Feedback(address) as feedback:
    print("ready", flush=True)
    level, running = 0.0, True
    while running and not event.getKeys(["escape"]):
        for result in feedback.poll():  # returns at once
            if result["kind"] == "volume":
                level = result.get(f"probability_{target}", level)  # a lost volume has none
            elif result["kind"] == "trial":
                answer.text = result["prediction"] if result["decided"] else "?"
                print(f"{result['onset']:.1f} s: {answer.text}", flush=True)
            elif result["kind"] == "run_end":
                running = False
        bar.height += 0.1 * (0.6 * level - bar.height)
        for stimulus in (frame, bar, answer):
            stimulus.draw()
        window.flip()
window.close()
