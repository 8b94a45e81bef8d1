// The game: two paddles and a ball. It knows nothing of Peerloom.
export const [UP, STAY, DOWN] = [0, 1, 2];
export const [LEFT, RIGHT] = [0, 1];
export const STEPS_PER_S = 30;

const PADDLE_REACH = 0.11;
const PADDLE_SPEED = 0.03;
const PADDLE_X = 0.04;
const SERVE_SPEED = 0.018;
const SPEED_UP = 1.1; // With each hit, so that every rally ends.

const clamp = (value, margin) => Math.min(Math.max(value, margin), 1 - margin);

export class Court {
  paddles = [0.5, 0.5];
  score = [0, 0];

  constructor() {
    this.serve();
  }

  serve() {
    this.ball = [0.7, 0.2 + 0.6 * Math.random()];
    this.velocity = [-SERVE_SPEED, 0.03 * (Math.random() - 0.5)];
  }

  /** What one side sees, as if it stood on the left. */
  view(side) {
    const [[x, y], [across, down]] = [this.ball, this.velocity];
    const isLeft = side === LEFT;
    return { ball: [isLeft ? x : 1 - x, y], velocity: [isLeft ? across : -across, down], paddle: this.paddles[side] };
  }

  /** Takes each side's move. Returns the side that has won the point, if one has. */
  step(moves) {
    this.paddles = this.paddles.map((y, side) => clamp(y + PADDLE_SPEED * (moves[side] - STAY), PADDLE_REACH));
    this.ball = [this.ball[0] + this.velocity[0], clamp(this.ball[1] + this.velocity[1], 0.02)];
    if (Math.abs(this.ball[1] - 0.5) >= 0.479) this.velocity[1] *= -1;
    const side = this.velocity[0] < 0 ? LEFT : RIGHT;
    if (this.view(side).ball[0] > PADDLE_X) return undefined;
    const miss = (this.ball[1] - this.paddles[side]) / PADDLE_REACH;
    if (Math.abs(miss) > 1.15) {
      this.score[1 - side]++;
      return 1 - side;
    }
    this.velocity = [-SPEED_UP * this.velocity[0], 0.012 * miss + 0.016 * (Math.random() - 0.5)];
    return undefined;
  }

  draw(context) {
    const { width, height } = context.canvas;
    context.fillStyle = "#14202b";
    context.fillRect(0, 0, width, height);
    context.fillStyle = "#3d5266";
    for (let y = 8; y < height; y += 28) context.fillRect(width / 2 - 1, y, 2, 14);
    context.font = "600 48px system-ui";
    context.textAlign = "center";
    for (const [side, colour] of ["#58c4dc", "#f5a65b"].entries()) {
      context.fillStyle = colour;
      context.fillText(this.score[side], width * (0.4 + 0.2 * side), 60);
      const x = side === LEFT ? PADDLE_X * width - 18 : (1 - PADDLE_X) * width + 8;
      context.fillRect(x, (this.paddles[side] - PADDLE_REACH) * height, 10, 2 * PADDLE_REACH * height);
    }
    context.fillStyle = "#fff";
    context.beginPath();
    context.arc(this.ball[0] * width, this.ball[1] * height, 8, 0, 2 * Math.PI);
    context.fill();
  }
}
